#include <utility>

#include "lockstep/autograd/detail/op.h"

namespace lockstep {
namespace {

using namespace detail;
namespace op = kernels::op;

// These two reduce dimensions `first` to `last` to size 1.
Tensor sum_over(const Tensor& x, int first, int last) {
  const Tensor y = raw::reduce(kernels::ReduceOps::id<op::Add>, x, first, last);
  return record("sum", y, {x}, [shape = x.shape()](const Tensor& dy, Gradients& dx) {
    dx.add(0, raw::expand(dy, shape));
  });
}

struct Summed {
  Tensor sum;
  double terms;  // In each of its elements.
};

Summed sum_along(const char* name, const Tensor& x, const Shape& dims, bool keepdim) {
  bool is_named[Shape::kMaxDims] = {};
  for (const int64_t dim : dims) {
    LOCKSTEP_REQUIRE(
        !std::exchange(is_named[raw::checked_dim(name, static_cast<int>(dim), x.shape())], true),
        "{}: {} names a dimension of the shape {} twice", name, to_string(dims),
        to_string(x.shape()));
  }
  Summed result{x, 1};
  for (int dim = x.dim() - 1; dim >= 0; --dim) {
    if (!is_named[dim]) continue;
    result.terms *= static_cast<double>(x.shape()[dim]);
    result.sum = sum_over(result.sum, dim, dim);
    if (!keepdim) result.sum = result.sum.squeeze(dim);
  }
  return result;
}

template <class Op>
Tensor extreme_over(const char* name, const Tensor& x, int first, int last) {
  LOCKSTEP_REQUIRE(raw::extent_around(x.shape(), first, last).length > 0,
                   "{}: {} has no elements to choose from", name, raw::describe(x));
  const Tensor y = raw::to(raw::reduce(kernels::ReduceOps::id<Op>, x, first, last), x.dtype());
  return record(name, y, {x}, [=, x = Saved(x), y = Saved(y)](const Tensor& dy, Gradients& dx) {
    const Tensor wins = eq(*x, *y).to(DType::f32);
    dx.add(0, wins * (dy / sum_over(wins, first, last)));
  });
}

template <class Op>
Tensor extreme_along(const char* name, const Tensor& x, int dim, bool keepdim) {
  dim = raw::checked_dim(name, dim, x.shape());
  const Tensor y = extreme_over<Op>(name, x, dim, dim);
  return keepdim ? y : y.squeeze(dim);
}

Tensor softmax_along(const char* name, const Tensor& input, int dim, bool logarithm) {
  if (raw::checked_dim(name, dim, input.shape()) != input.dim() - 1) {
    return softmax_along(name, input.transpose(dim, -1), -1, logarithm).transpose(dim, -1);
  }
  const Tensor x = dense(name, input), y = empty_like(x);
  const kernels::Rows rows = rows_of(name, x);
  if (y.numel() > 0)
    kernels::run(x.device(), &Table::softmax, rows, logarithm, floats(x), floats(y));
  return record(name, y, {input}, [=, y = Saved(y)](const Tensor& dy, Gradients& dx) {
    const kernels::Output target = output(dx, 0);
    if (dy.numel() == 0) return;
    kernels::run(dy.device(), &Table::softmax_backward, rows, logarithm, floats(*y),
                 floats(raw::contiguous(dy)), target);
  });
}

}  // namespace

Tensor sum(const Tensor& x) { return sum_over(x, 0, x.dim() - 1).reshape({}); }

Tensor sum(const Tensor& x, int dim, bool keepdim) { return sum(x, Shape{dim}, keepdim); }

Tensor sum(const Tensor& x, const Shape& dims, bool keepdim) {
  return sum_along("sum", x, dims, keepdim).sum;
}

Tensor mean(const Tensor& x) {
  require_floats("mean", "input", x);
  return sum(x) / static_cast<double>(x.numel());
}

Tensor mean(const Tensor& x, int dim, bool keepdim) { return mean(x, Shape{dim}, keepdim); }

Tensor mean(const Tensor& x, const Shape& dims, bool keepdim) {
  require_floats("mean", "input", x);
  const Summed summed = sum_along("mean", x, dims, keepdim);
  return summed.sum / summed.terms;
}

Tensor max(const Tensor& x) { return extreme_over<op::Max>("max", x, 0, x.dim() - 1).reshape({}); }
Tensor min(const Tensor& x) { return extreme_over<op::Min>("min", x, 0, x.dim() - 1).reshape({}); }
Tensor max(const Tensor& x, int dim, bool keepdim) {
  return extreme_along<op::Max>("max", x, dim, keepdim);
}
Tensor min(const Tensor& x, int dim, bool keepdim) {
  return extreme_along<op::Min>("min", x, dim, keepdim);
}

Tensor argmax(const Tensor& input, int dim, bool keepdim) {
  const Tensor x = dense("argmax", input);
  dim = raw::checked_dim("argmax", dim, x.shape());
  LOCKSTEP_REQUIRE(x.shape()[dim] > 0, "argmax: dimension {} of {} has no elements to choose from",
                   dim, raw::describe(x));
  Shape shape = x.shape();
  shape[dim] = 1;
  if (!keepdim) shape.erase(dim);
  Tensor indices = empty(shape, DType::i64, x.device());
  if (indices.numel() == 0) return indices;
  kernels::run(x.device(), &Table::argmax, raw::extent_around(x.shape(), dim, dim), floats(x),
               indices.data<int64_t>());
  return indices;
}

Tensor softmax(const Tensor& x, int dim) { return softmax_along("softmax", x, dim, false); }
Tensor log_softmax(const Tensor& x, int dim) { return softmax_along("log_softmax", x, dim, true); }

}  // namespace lockstep
