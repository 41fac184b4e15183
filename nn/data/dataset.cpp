#include "lockstep/nn/data/dataset.h"

#include <zlib.h>

#include "lockstep/kernels/detail/philox.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep::nn {
namespace {

// Hashes the layout and the bytes; of a large array, evenly spaced pieces with both ends.
uint64_t hash_array(uint64_t hash, const StoredArray& array) {
  constexpr size_t kPiece = 1 << 16, kMostPieces = 1 << 10;
  hash = kernels::derive_key(hash, static_cast<uint64_t>(array.layout().encoding));
  for (int64_t size : array.shape()) hash = kernels::derive_key(hash, size);
  const size_t size = array.bytes().size();
  const size_t pieces = std::min(kMostPieces, (size + kPiece - 1) / kPiece);
  for (size_t i = 0; i < pieces; ++i) {
    const size_t offset =
        size <= kPiece * kMostPieces ? i * kPiece : (size - kPiece) * i / (pieces - 1);
    const Bytes piece = array.bytes().slice(offset, kPiece);
    hash = kernels::derive_key(
        hash, crc32_z(0, reinterpret_cast<const Bytef*>(piece.data()), piece.size()));
  }
  return hash;
}

void require_sample_index(int64_t index, int64_t size) {
  LOCKSTEP_REQUIRE(index >= 0 && index < size, "asked for sample {} of a dataset of {}", index,
                   size);
}

class TransformedDataset final : public Dataset {
 public:
  TransformedDataset(std::shared_ptr<const Dataset> source, Transform transform)
      : source_(std::move(source)), transform_(std::move(transform)) {}

  int64_t size() const override { return source_->size(); }
  Sample get(int64_t index, Generator& random) const override {
    return transform_(source_->get(index, random), random);
  }
  // What a transform computes may round differently on another machine, so only its source counts.
  uint64_t fingerprint() const override { return source_->fingerprint(); }

 private:
  std::shared_ptr<const Dataset> source_;
  Transform transform_;
};

class SubsetDataset final : public Dataset {
 public:
  SubsetDataset(std::shared_ptr<const Dataset> source, std::vector<int64_t> indices)
      : source_(std::move(source)), indices_(std::move(indices)) {
    for (int64_t index : indices_) require_sample_index(index, source_->size());
  }

  int64_t size() const override { return std::ssize(indices_); }
  Sample get(int64_t index, Generator& random) const override {
    return source_->get(in_source(index), random);
  }
  std::optional<NamedTensors> gather(std::span<const int64_t> indices) const override {
    std::vector<int64_t> mapped(indices.begin(), indices.end());
    for (int64_t& index : mapped) index = in_source(index);
    return source_->gather(mapped);
  }
  uint64_t fingerprint() const override {
    return hash_array(source_->fingerprint(), tensor<int64_t>(indices_));
  }

 private:
  int64_t in_source(int64_t index) const {
    require_sample_index(index, size());
    return indices_[index];
  }

  std::shared_ptr<const Dataset> source_;
  std::vector<int64_t> indices_;
};

Tensor stack_named(const std::vector<Sample>& samples, const std::string& name) {
  const Tensor& first = samples.front()[name];
  Shape shape = first.shape();
  shape.insert(0, std::ssize(samples));
  Tensor stacked = empty(shape, first.dtype());
  auto* target = static_cast<char*>(stacked.raw_data());
  for (const Sample& sample : samples) {
    const Tensor& value = sample[name];
    LOCKSTEP_REQUIRE(value.shape() == first.shape() && value.dtype() == first.dtype(),
                     "cannot stack samples: \"{}\" is {} in one and {} in another. Make them "
                     "alike, or give the loader a `collate` function that pads them.",
                     name, raw::describe(first), raw::describe(value));
    const Tensor packed = raw::contiguous(raw::to(value, Device::cpu));
    target = std::copy_n(static_cast<const char*>(packed.raw_data()), packed.nbytes(), target);
  }
  return stacked;
}

}  // namespace

uint64_t Dataset::fingerprint() const {
  const int64_t count = size(), probes = std::min<int64_t>(count, 64);
  uint64_t hash = count;
  for (int64_t probe = 0; probe < probes; ++probe) {
    Generator random;
    for (const auto& [name, value] : get(count / probes * probe, random))
      hash = hash_array(hash, value);
  }
  return hash;
}

TensorDataset::TensorDataset(std::vector<Field> fields) : fields_(std::move(fields)) {
  LOCKSTEP_REQUIRE(!fields_.empty(), "TensorDataset: needs at least one tensor");
  const Field& first = fields_.front();
  for (Field& field : fields_) {
    const Shape& shape = field.values.shape();
    if (shape.empty())
      fail<InputError>("\"{}\" is a single number, but a dataset needs a row for each sample",
                       field.name);
    if (shape[0] != first.values.shape()[0])
      fail<InputError>("\"{}\" has {} rows but \"{}\" has {}; each needs one row for each sample",
                       first.name, first.values.shape()[0], field.name, shape[0]);
    if (!field.dtype) field.dtype = field.divisor == 1 ? field.values.dtype() : DType::f32;
  }
}

Sample TensorDataset::get(int64_t index, Generator&) const {
  require_sample_index(index, size());
  Sample sample;
  for (const Field& field : fields_) {
    const Tensor row = field.values.rows({&index, 1}, *field.dtype, field.divisor);
    Shape shape = row.shape();
    shape.erase(0);
    sample.set(field.name, raw::reshape(row, shape));
  }
  return sample;
}

std::optional<NamedTensors> TensorDataset::gather(std::span<const int64_t> indices) const {
  NamedTensors batch;
  for (const Field& field : fields_)
    batch.set(field.name, field.values.rows(indices, *field.dtype, field.divisor));
  return batch;
}

uint64_t TensorDataset::fingerprint() const {
  uint64_t hash = 0;
  for (const Field& field : fields_) hash = hash_array(hash, field.values);
  return hash;
}

std::shared_ptr<const Dataset> transformed(std::shared_ptr<const Dataset> source,
                                           Transform transform) {
  LOCKSTEP_REQUIRE(source && transform, "transformed: needs a dataset and a function");
  return std::make_shared<TransformedDataset>(std::move(source), std::move(transform));
}

std::shared_ptr<const Dataset> subset(std::shared_ptr<const Dataset> source,
                                      std::vector<int64_t> indices) {
  LOCKSTEP_REQUIRE(source, "subset: the dataset is null");
  return std::make_shared<SubsetDataset>(std::move(source), std::move(indices));
}

NamedTensors stack_samples(const std::vector<Sample>& samples) {
  LOCKSTEP_REQUIRE(!samples.empty(), "cannot stack samples: there are none");
  for (const Sample& sample : samples)
    LOCKSTEP_REQUIRE(sample.size() == samples.front().size(),
                     "cannot stack samples: one has {} tensors and another has {}",
                     samples.front().size(), sample.size());
  NamedTensors batch;
  for (const auto& [name, value] : samples.front()) batch.set(name, stack_named(samples, name));
  return batch;
}

}  // namespace lockstep::nn
