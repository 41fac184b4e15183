// What --data means when it names a folder of pictures.
#include "apps/data/source.h"

#include <numeric>

#include "apps/cli/refuse.h"
#include "apps/data/holdout.h"
#include "apps/data/pictures/dataset.h"
#include "apps/data/table/text.h"
#include "lockstep/nn/data/idx.h"

namespace lockstep::apps {
namespace {

using pictures::Augment;
using pictures::Listing;

// Starting weights expect what they were trained on. A bare file is taken for torchvision's.
pictures::Config config_for(const SourceOptions& options, Augment augment) {
  std::optional<pictures::Config> config = pictures::Config::in_folder(options.init);
  if (!config) {
    config.emplace().preprocessing.size = options.usual_image_size;
    if (options.init.empty() && augment != Augment::crop) config->preprocessing.crop_share = 1;
  }
  config->preprocessing.size = options.image_size.value_or(config->preprocessing.size);
  return *config;
}

// Here and not on the dataset, since held-out pictures must not be augmented.
Listing hold_out_files(Listing& listing, double share, uint64_t seed) {
  std::vector<int64_t> kept(listing.files.size());
  std::iota(kept.begin(), kept.end(), 0);
  Listing held{listing.root, listing.classes};
  for (const int64_t row : hold_out(kept, share, seed))
    held.files.push_back(std::move(listing.files[row]));
  for (size_t i = 0; i < kept.size(); ++i) std::swap(listing.files[i], listing.files[kept[i]]);
  listing.files.resize(kept.size());
  return held;
}

}  // namespace

bool holds_pictures(const std::filesystem::path& path) {
  std::error_code absent;
  return !std::filesystem::exists(path / "x.npy", absent) &&
         !nn::has_idx_split(path, nn::Split::train) && !nn::has_idx_split(path, nn::Split::test) &&
         pictures::looks_like_pictures(path);
}

Source read_picture_source(const SourceOptions& options, std::vector<std::string>& notices) {
  if (options.usual_image_size == 0) {
    refuse(
        "{} is a folder, but has neither x.npy nor train-images-idx3-ubyte. Folders of pictures "
        "are for resnet and cnn",
        options.data);
  }
  if (options.table.task == "regress") refuse("--task: a folder of pictures holds classes");
  const Augment augment = options.augment == "crop"   ? Augment::crop
                          : options.augment == "flip" ? Augment::flip
                                                      : Augment::none;
  pictures::Config config = config_for(options, augment);
  const pictures::Preprocessing& how = config.preprocessing;
  Listing train = pictures::list_classes(options.data, notices), test;
  if (!options.test_data.empty()) {
    if (!holds_pictures(options.test_data))
      refuse("--data is a folder of pictures, so --test-data must be one too, but {} is not",
             options.test_data);
    test = pictures::list_classes(options.test_data, notices, train.classes);
  } else if (options.table.holdout || options.needs_test) {
    test = hold_out_files(train, options.table.holdout.value_or(kUsualHoldout), options.seed);
    notices.push_back(fmt::format("{}: {} to train on, {} held out", options.data,
                                  table::counted(std::ssize(train.files), "picture"),
                                  test.files.size()));
  }
  config.classes = train.classes;

  Source source{{{3, how.size, how.size}, std::ssize(train.classes), true}};
  source.train = std::make_shared<pictures::PictureDataset>(std::move(train), how, augment);
  if (!test.files.empty())
    source.test = std::make_shared<pictures::PictureDataset>(std::move(test), how);
  source.pictures = config;
  return source;
}

}  // namespace lockstep::apps
