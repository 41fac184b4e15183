// Tensor's methods that view, copy or overwrite.
#include "lockstep/autograd/detail/op.h"

namespace lockstep {
namespace {

using namespace detail;

void pass_through(const Tensor& dy, Gradients& dx) { dx.add(0, dy); }

void require_unrecorded(const char* op, const Tensor& target, const Tensor& source) {
  LOCKSTEP_REQUIRE(
      !is_grad_enabled() || !(target.requires_grad() || source.requires_grad()),
      "{}: a write in place is not recorded, but the {} requires a gradient. Use the op "
      "that returns a new tensor, or detach it, or write under NoGrad",
      op, target.requires_grad() ? "target" : "source");
}

template <class Op>
Tensor update_in_place(const char* op, const Tensor& target, const Tensor& other) {
  require_unrecorded(op, target, other);
  raw::binary_in_place<Op>(target, other, op);
  return target;
}

}  // namespace

Tensor Tensor::reshape(const Shape& asked) const {
  return record(
      "reshape", raw::reshape(*this, asked), {*this},
      [before = shape()](const Tensor& dy, Gradients& dx) { dx.add(0, raw::reshape(dy, before)); });
}

Tensor Tensor::flatten(int first_dim, int last_dim) const {
  if (dim() == 0) return reshape({1});
  const int first = raw::checked_dim("flatten", first_dim, shape());
  const int last = raw::checked_dim("flatten", last_dim, shape());
  LOCKSTEP_REQUIRE(first <= last, "flatten: dimension {} comes after dimension {} in the shape {}",
                   first_dim, last_dim, to_string(shape()));
  if (first == last) return *this;
  Shape merged = shape();
  for (int next = last; next > first; --next) {
    merged[first] *= merged[next];
    merged.erase(next);
  }
  return reshape(merged);
}

Tensor Tensor::unsqueeze(int position) const {
  Shape wider = shape();
  LOCKSTEP_REQUIRE(position >= -dim() - 1 && position <= dim(),
                   "unsqueeze: the shape {} has no place for a dimension {}", to_string(shape()),
                   position);
  wider.insert(position < 0 ? position + dim() + 1 : position, 1);
  return reshape(wider);
}

Tensor Tensor::squeeze(int position) const {
  position = raw::checked_dim("squeeze", position, shape());
  if (shape()[position] != 1) return *this;
  Shape narrower = shape();
  narrower.erase(position);
  return reshape(narrower);
}

Tensor Tensor::transpose(int dim0, int dim1) const {
  return record(
      "transpose", raw::transpose(*this, dim0, dim1), {*this},
      [=](const Tensor& dy, Gradients& dx) { dx.add(0, raw::transpose(dy, dim0, dim1)); });
}

Tensor Tensor::permute(const Shape& dims) const {
  return record("permute", raw::permute(*this, dims), {*this},
                [dims](const Tensor& dy, Gradients& dx) {
                  Shape inverse = dims;
                  for (int i = 0; i < dims.size(); ++i)
                    inverse[static_cast<int>(dims[i] + dims.size()) % dims.size()] = i;
                  dx.add(0, raw::permute(dy, inverse));
                });
}

Tensor Tensor::expand(const Shape& asked) const {
  Shape larger = asked;
  for (int back = 1; back <= std::min(dim(), larger.size()); ++back) {
    if (int64_t& wanted = larger[larger.size() - back]; wanted == -1) wanted = size(-back);
  }
  return record("expand", raw::expand(*this, larger), {*this}, pass_through);
}

Tensor Tensor::slice(int along, int64_t begin, int64_t end, int64_t step) const {
  return record("slice", raw::slice(*this, along, begin, end, step), {*this},
                [=, whole = shape()](const Tensor& dy, Gradients& dx) {
                  const Tensor sum = zeroed_target(dx, 0, whole, dy.device());
                  raw::binary_in_place<kernels::op::Add>(raw::slice(sum, along, begin, end, step),
                                                         widened(dy));
                });
}

Tensor Tensor::select(int along, int64_t index) const {
  const int64_t count = shape()[raw::checked_dim("select", along, shape())];
  LOCKSTEP_REQUIRE(index >= -count && index < count,
                   "select: there is no index {} in dimension {} of the shape {}", index, along,
                   to_string(shape()));
  if (index < 0) index += count;
  return slice(along, index, index + 1).squeeze(along);
}

std::vector<Tensor> Tensor::chunk(int64_t count, int along) const {
  const int64_t length = shape()[raw::checked_dim("chunk", along, shape())];
  LOCKSTEP_REQUIRE(count > 0 && count <= length && length % count == 0,
                   "chunk: dimension {} of the shape {} does not divide into {} equal parts. For "
                   "unequal ones, use slice",
                   along, to_string(shape()), count);
  std::vector<Tensor> parts;
  for (int64_t begin = 0; begin < length; begin += length / count)
    parts.push_back(slice(along, begin, begin + length / count));
  return parts;
}

Tensor Tensor::clone() const { return record("clone", raw::clone(*this), {*this}, pass_through); }

Tensor Tensor::contiguous() const { return is_contiguous() ? *this : clone(); }

Tensor Tensor::to(Device target) const {
  if (target == device()) return *this;
  return record(
      "to", raw::to(*this, target), {*this},
      [source = device()](const Tensor& dy, Gradients& dx) { dx.add(0, raw::to(dy, source)); });
}

Tensor Tensor::to(DType target) const {
  if (target == dtype() || !is_floating(target)) return raw::to(*this, target);
  return record("to", raw::to(*this, target), {*this}, pass_through);
}

Tensor Tensor::copy_(const Tensor& source) const {
  require_unrecorded("copy_", *this, source);
  raw::copy(*this, source);
  return *this;
}

Tensor Tensor::fill_(double value) const {
  require_unrecorded("fill_", *this, *this);
  raw::fill(*this, value);
  return *this;
}

Tensor Tensor::add_(const Tensor& other) const {
  return update_in_place<kernels::op::Add>("add_", *this, other);
}
Tensor Tensor::sub_(const Tensor& other) const {
  return update_in_place<kernels::op::Sub>("sub_", *this, other);
}
Tensor Tensor::mul_(const Tensor& other) const {
  return update_in_place<kernels::op::Mul>("mul_", *this, other);
}
Tensor Tensor::div_(const Tensor& other) const {
  return update_in_place<kernels::op::Div>("div_", *this, other);
}
Tensor Tensor::mul_(double factor) const { return mul_(raw::scalar_like(*this, factor)); }
Tensor Tensor::div_(double divisor) const { return div_(raw::scalar_like(*this, divisor)); }

}  // namespace lockstep
