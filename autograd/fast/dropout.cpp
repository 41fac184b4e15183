#include "lockstep/autograd/fast/operands.h"

namespace lockstep::fast {

std::optional<Tensor> dropout(const kernels::Dropout& mask, const Tensor& x) {
  if (x.dtype() != DType::bf16 || !keeps_bf16(x.device())) return {};
  const Tensor y = empty_like(x);
  run(&FastTable::dropout, mask, halves(raw::contiguous(x)), halves(y));
  return y;
}

}  // namespace lockstep::fast
