#include "lockstep/autograd/fast/rounded_weights.h"

#include <mutex>

#include "lockstep/autograd/detail/node.h"
#include "lockstep/autograd/fast/operands.h"

namespace lockstep {

struct detail::RoundedCopy {
  Tensor values;
  std::weak_ptr<Storage> source;  // Module::to gives a parameter other memory.
  uint32_t version;
};

namespace fast {
namespace {

RoundedCopy* copy_of(const Tensor& parameter) {
  const TensorState& state = parameter.state();
  RoundedCopy* copy = state.node != nullptr ? state.node->rounded.get() : nullptr;
  return copy != nullptr && copy->source.lock() == state.storage ? copy : nullptr;
}

void round_into(const Tensor& values, const Tensor& weight) {
  raw::copy(raw::slice(values, 0, 0, weight.shape()[0]), weight);
}

}  // namespace

Tensor rounded(const Tensor& weight) {
  static std::mutex mutex;  // Threads may evaluate one model together.
  const std::lock_guard lock(mutex);
  const auto& node = weight.state().node;
  const bool keeps_copy = node != nullptr && node->is_leaf();
  if (keeps_copy && rounded_log != nullptr) rounded_log->push_back(weight);
  if (RoundedCopy* copy = copy_of(weight)) {
    if (!has_current_copy(weight)) round_into(copy->values, weight);
    copy->version = raw::version(weight);
    return copy->values;
  }
  Shape shape = weight.shape();
  shape[0] = kernels::padded_width(shape[0]);
  Tensor values = empty(shape, DType::bf16, weight.device());
  raw::fill(raw::slice(values, 0, weight.shape()[0], shape[0]), 0);
  round_into(values, weight);
  if (keeps_copy) {
    node->rounded = std::make_shared<RoundedCopy>(
        RoundedCopy{values, weight.state().storage, raw::version(weight)});
  }
  return values;
}

kernels::BFloat16* rounded_data(const Tensor& parameter) {
  const RoundedCopy* copy = copy_of(parameter);
  return copy != nullptr ? halves(copy->values) : nullptr;
}

bool has_current_copy(const Tensor& parameter) {
  const RoundedCopy* copy = copy_of(parameter);
  return copy != nullptr && copy->version == raw::version(parameter);
}

// A copy that was out of date stays so, since a step that is dropped writes nothing.
void mark_written_with_copy(const Tensor& parameter) {
  const bool was_current = has_current_copy(parameter);
  raw::mark_written(parameter);
  RoundedCopy* copy = copy_of(parameter);
  if (copy != nullptr) raw::mark_written(copy->values);
  if (was_current) copy->version = raw::version(parameter);
}

}  // namespace fast
}  // namespace lockstep
