#include "apps/data/pictures/dataset.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "apps/cli/refuse.h"
#include "lockstep/kernels/log.h"

namespace lockstep::apps::pictures {

PictureDataset::PictureDataset(Listing listing, const Preprocessing& preprocessing, Augment augment)
    : listing_(std::move(listing)), preprocessing_(preprocessing), augment_(augment) {
  preprocessing.check();
}

std::optional<Picture> PictureDataset::read(int64_t index) const {
  const std::filesystem::path path = listing_.root / listing_.files[index].name;
  try {
    return decode(read_picture_file(path));
  } catch (const InputError& error) {
    const std::lock_guard lock(mutex_);
    if (reported_.insert(index).second) {
      log_notice(fmt::format("skipped {}{}: {}", shown_path(path),
                             listing_.classes.empty() ? "" : " for the picture after it",
                             error.what()));
    }
    return std::nullopt;
  }
}

nn::Sample PictureDataset::get(int64_t index, Generator& random) const {
  // More than this in a row means that the disk has gone, and not that a file is damaged.
  constexpr int64_t kMostSkipped = 100;
  if (index < 0 || index >= size())
    refuse<Error>("asked for sample {} of a dataset of {}", index, size());
  const int64_t tries = std::min(size(), kMostSkipped), side = preprocessing_.size;
  for (int64_t skipped = 0; skipped < tries; ++skipped) {
    const int64_t at = (index + skipped) % size();
    const std::optional<Picture> picture = read(at);
    if (!picture && !listing_.classes.empty()) continue;
    nn::Sample sample;
    sample.set("x", picture ? prepare(*picture, preprocessing_, augment_, random)
                            : full({3, side, side}, NAN));
    if (!listing_.classes.empty())
      sample.set("y", full({}, static_cast<double>(listing_.files[at].label), DType::i64));
    return sample;
  }
  refuse("{}: {} pictures in a row cannot be read, from {} on", shown_path(listing_.root), tries,
         shown_path(listing_.files[index].name));
}

}  // namespace lockstep::apps::pictures
