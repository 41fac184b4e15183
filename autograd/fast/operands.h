#pragma once

#include "lockstep/autograd/detail/op.h"
#include "lockstep/autograd/fast/check.h"
#include "lockstep/autograd/fast/ops.h"
#include "lockstep/kernels/detail/fast_table.h"

// What the fast ops share.
namespace lockstep::fast {

using namespace detail;
using kernels::FastTable;

// run(&FastTable::activate, activation, count, x, y)
template <class Result, class... Parameters>
Result run(Result (*FastTable::*kernel)(const kernels::Context&, Parameters...),
           std::type_identity_t<Parameters>... arguments) {
  return (kernels::fast_table().*kernel)(kernels::cuda_backend().context, arguments...);
}

// Null for an undefined tensor.
inline kernels::BFloat16* halves(const Tensor& tensor) {
  return tensor.defined() ? static_cast<kernels::BFloat16*>(tensor.raw_data()) : nullptr;
}

// Whether all that are defined hold floats on the GPU, and at least one.
inline bool are_operands(std::initializer_list<Tensor> tensors) {
  return std::all_of(tensors.begin(), tensors.end(), [](const Tensor& x) {
    return !x.defined() || (is_floating(x.dtype()) && x.device() == Device::cuda && x.numel() > 0);
  });
}

// Contiguous and aligned.
inline Tensor dense_as(DType dtype, const Tensor& x) { return aligned(raw::to(x, dtype)); }

// ---- Padded tensors: bf16, with rows that are kernels::padded_width apart

// The padding is unwritten.
Tensor empty_padded(const Shape& shape);
// Whether the padding is the tensor's to read, and not its neighbours' memory.
bool is_padded(const Tensor& x);
// The tensor itself, or a copy whose padding is zero.
Tensor as_padded(const Tensor& x);

}  // namespace lockstep::fast
