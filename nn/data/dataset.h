#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lockstep/tensor/named_tensors.h"
#include "lockstep/tensor/random.h"
#include "lockstep/tensor/stored_array.h"

namespace lockstep::nn {

using Sample = NamedTensors;

// Numbered samples, each any number of named CPU tensors. A loader's workers call these functions
// from several threads at once.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual int64_t size() const = 0;
  // `random` depends on the seed, the epoch and the index, and not on the rank or the worker.
  virtual Sample get(int64_t index, Generator& random) const = 0;

  // A fast path for datasets that draw no random numbers: these samples, already stacked.
  virtual std::optional<NamedTensors> gather(std::span<const int64_t> /*indices*/) const {
    return std::nullopt;
  }
  // Tells this dataset from another when a run is resumed. By default, a hash of the size and of
  // 64 evenly spaced samples.
  virtual uint64_t fingerprint() const;
};

// The rows of tensors, or of arrays in mapped files.
class TensorDataset : public Dataset {
 public:
  // Rows are converted as they are batched, so u8 images stay u8 until then.
  struct Field {
    std::string name;
    StoredArray values;  // A Tensor will do.
    std::optional<DType> dtype = {};
    float divisor = 1;
  };

  // TensorDataset({{"x", images, DType::f32, 255}, {"y", labels}})
  explicit TensorDataset(std::vector<Field> fields);
  const std::vector<Field>& fields() const { return fields_; }

  int64_t size() const override { return fields_.front().values.shape()[0]; }
  Sample get(int64_t index, Generator& random) const override;
  std::optional<NamedTensors> gather(std::span<const int64_t> indices) const override;
  // Covers every byte of a field of up to 64 MiB, and that much of a larger one.
  uint64_t fingerprint() const override;

 private:
  std::vector<Field> fields_;
};

using Transform = std::function<Sample(Sample sample, Generator& random)>;
// Each sample of `source`, passed through `transform`.
std::shared_ptr<const Dataset> transformed(std::shared_ptr<const Dataset> source,
                                           Transform transform);
// These samples of `source`, in this order.
std::shared_ptr<const Dataset> subset(std::shared_ptr<const Dataset> source,
                                      std::vector<int64_t> indices);

// The default collation: stacks the tensors of each name along a new first dimension.
NamedTensors stack_samples(const std::vector<Sample>& samples);

}  // namespace lockstep::nn
