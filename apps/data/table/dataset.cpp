#include "apps/data/table/dataset.h"

#include <cmath>

namespace lockstep::apps::table {
namespace {

std::vector<nn::TensorDataset::Field> compact_fields(const Tensor& codes, const Tensor& targets) {
  std::vector<nn::TensorDataset::Field> fields = {{"x", codes}};
  if (targets.defined()) fields.push_back({"y", targets});
  return fields;
}

}  // namespace

TableDataset::TableDataset(const Schema& schema, const Tensor& codes, const Tensor& targets)
    : features_(schema.features),
      inputs_(schema.inputs()),
      compact_(compact_fields(codes, targets)) {}

nn::Sample TableDataset::get(int64_t index, Generator& random) const {
  return expanded(compact_.get(index, random));
}

std::optional<NamedTensors> TableDataset::gather(std::span<const int64_t> indices) const {
  return expanded(*compact_.gather(indices));
}

NamedTensors TableDataset::expanded(NamedTensors batch) const {
  const Tensor codes = batch["x"];
  Shape shape = codes.shape();
  shape[shape.size() - 1] = inputs_;
  const Tensor x = zeros(shape);
  const float* code = codes.data<float>();
  for (float *input = x.data<float>(), *end = input + x.numel(); input != end;) {
    for (const Column& column : features_) {
      if (std::isnan(*code)) {
        if (column.flags_missing) input[1] = 1;
      } else if (column.is_category()) {
        input[static_cast<size_t>(*code)] = 1;
      } else {
        input[0] = *code;
      }
      input += column.width();
      ++code;
    }
  }
  batch.set("x", x);
  return batch;
}

}  // namespace lockstep::apps::table
