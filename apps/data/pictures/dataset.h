#pragma once

#include <mutex>
#include <optional>
#include <set>

#include "apps/data/pictures/folder.h"
#include "apps/data/pictures/preprocessing.h"
#include "lockstep/nn/data/dataset.h"

namespace lockstep::apps::pictures {

// Pictures that are read and decoded when they are asked for: "x", and "y" if there are classes.
// Give its loader some workers.
//
// A file that turns out to be damaged gets a notice. With classes, the next picture stands in for
// it, so that every rank count sees the same batches. Without, its "x" is NaN.
class PictureDataset final : public nn::Dataset {
 public:
  PictureDataset(Listing listing, const Preprocessing& preprocessing,
                 Augment augment = Augment::none);
  const Listing& listing() const { return listing_; }

  int64_t size() const override { return std::ssize(listing_.files); }
  nn::Sample get(int64_t index, Generator& random) const override;
  uint64_t fingerprint() const override { return listing_.fingerprint; }

 private:
  std::optional<Picture> read(int64_t index) const;

  const Listing listing_;
  const Preprocessing preprocessing_;
  const Augment augment_;
  mutable std::mutex mutex_;
  mutable std::set<int64_t> reported_;
};

}  // namespace lockstep::apps::pictures
