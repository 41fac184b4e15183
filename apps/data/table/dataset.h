#pragma once

#include "apps/data/table/schema.h"
#include "lockstep/nn/data/dataset.h"

namespace lockstep::apps::table {

// Rows that take one float a cell until they are batched, however many categories there are.
class TableDataset final : public nn::Dataset {
 public:
  // `codes` is f32 [rows, features]: a standardised number or the position of a category, and NaN
  // for a missing number or an unknown category. `targets` may be undefined.
  TableDataset(const Schema& schema, const Tensor& codes, const Tensor& targets);

  int64_t size() const override { return compact_.size(); }
  nn::Sample get(int64_t index, Generator& random) const override;
  std::optional<NamedTensors> gather(std::span<const int64_t> indices) const override;
  uint64_t fingerprint() const override { return compact_.fingerprint(); }

 private:
  NamedTensors expanded(NamedTensors batch) const;

  std::vector<Column> features_;
  int64_t inputs_;
  nn::TensorDataset compact_;
};

}  // namespace lockstep::apps::table
