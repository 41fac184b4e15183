#pragma once

#include <iterator>
#include <vector>

#include "lockstep/nn/data/dataset.h"

namespace lockstep::nn {

// Consecutive rows of one global batch, on the CPU: batch["x"], batch.rows.
struct Batch : NamedTensors {
  int64_t rows = 0;
  int64_t first_row = 0;    // Where these rows start within the global batch.
  int64_t global_rows = 0;  // Fewer than batch_size in an epoch's last batch.

  Batch to(Device device) const {
    Batch moved = *this;
    for (const auto& [name, value] : *this) moved.set(name, value.to(device));
    return moved;
  }
};

// Which contiguous share of each global batch a loader takes. Nothing is padded or repeated, so
// the first shares may be larger than the rest, and the last may be empty.
struct Shard {
  int index = 0, count = 1;
  // The most rows in one of next_micro_batches(); 0 for no limit.
  int64_t micro_batch = 0;
  // Deals out whole micro-batches instead of rows, so that they are the same for any `count`.
  bool aligned = false;
  // The shares' sizes in proportion, one for each, from 0 to kMostWeight. Empty for equal shares.
  std::vector<int64_t> weights = {};
  // Shares and micro-batches start at multiples of so many rows. It must divide `micro_batch`.
  int64_t granule = 1;

  static constexpr int64_t kMostWeight = 1'000'000;
  struct Range {
    int64_t first = 0, rows = 0;
  };
  Range share_of(int64_t global_rows) const;
};

struct LoaderOptions {
  int64_t batch_size = 1;  // Of the global batch.
  bool shuffle = true;
  uint64_t seed = 0;
  bool drop_last = false;  // Leaves out an epoch's last batch if it is short.
  Shard shard = {};
  // Threads that load ahead. With none, the caller's thread loads, which is fastest when loading
  // only copies rows. The batches are the same either way.
  int workers = 0;
  int prefetch = 2;  // Batches that each worker may be ahead.
  // Turns one or more samples into a batch. By default, stack_samples.
  std::function<NamedTensors(const std::vector<Sample>&)> collate = {};
};

// An endless series of batches, in which batch n depends only on the dataset, the options and n.
// Each epoch visits every sample once, in a new order. For one thread at a time.
class DataLoader {
 public:
  DataLoader(std::shared_ptr<const Dataset> dataset, LoaderOptions options);
  ~DataLoader();
  DataLoader(DataLoader&&) noexcept;
  DataLoader& operator=(DataLoader&&) noexcept;

  const Dataset& dataset() const;
  const LoaderOptions& options() const;
  void set_shard(const Shard& shard);

  int64_t batches_per_epoch() const;
  // Global batches taken so far, over all epochs.
  int64_t position() const;
  int64_t epoch() const { return position() / batches_per_epoch(); }
  void seek(int64_t position);

  // This shard's share of the next global batch. An empty share has tensors of 0 rows. What the
  // dataset throws comes out here, and the position moves on all the same.
  Batch next();
  // The same share in pieces, each collated on its own. An empty share is one piece of 0 rows.
  std::vector<Batch> next_micro_batches();

  // `for (const Batch& batch : loader)` runs to the end of the current epoch.
  class Iterator {
   public:
    explicit Iterator(DataLoader& loader) : loader_(&loader), batch_(loader.next()) {}
    const Batch& operator*() const { return batch_; }
    Iterator& operator++();
    bool operator==(std::default_sentinel_t) const { return loader_ == nullptr; }

   private:
    DataLoader* loader_;
    Batch batch_;
  };
  Iterator begin() { return Iterator(*this); }
  std::default_sentinel_t end() const { return {}; }

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep::nn
