// Our side of compare_pictures.py: pictures_peer FOLDER none|crop. Prints the milliseconds from a
// file's name to its f32 [3, 224, 224], on this thread.
#include <chrono>
#include <cstdio>
#include <string_view>

#include "apps/data/pictures/dataset.h"

int main(int argc, char** argv) {
  using namespace lockstep::apps::pictures;
  if (argc != 3) return 2;
  const PictureDataset set(list_pictures(argv[1]), {.crop_share = 0.95, .filter = Filter::bicubic},
                           std::string_view(argv[2]) == "crop" ? Augment::crop : Augment::none);
  lockstep::Generator random;
  set.get(0, random);
  const auto start = std::chrono::steady_clock::now();
  for (int64_t i = 0; i < set.size(); ++i) set.get(i, random);
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
  std::printf("%g\n", time.count() / static_cast<double>(set.size()));
}
