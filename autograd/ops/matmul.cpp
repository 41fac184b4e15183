#include <utility>

#include "lockstep/autograd/detail/autocast.h"
#include "lockstep/autograd/detail/op.h"
#include "lockstep/autograd/fast/ops.h"

namespace lockstep {
namespace {

using namespace detail;
using kernels::Matrix;

Matrix flipped(Matrix matrix) {
  matrix.transposed = !matrix.transposed;
  return matrix;
}

// Contiguous rows of `width` elements.
Matrix row_major(const Tensor& tensor, int64_t width) {
  return {tensor.raw_data(), std::max<int64_t>(width, 1)};
}

// A [batch, rows, columns] tensor, if a kernel can read it in place.
std::optional<Matrix> in_place(const Tensor& tensor) {
  for (const int along : {2, 1}) {
    const int across = 3 - along;
    const int64_t length = std::max<int64_t>(tensor.shape()[along], 1);
    const int64_t leading = tensor.shape()[across] > 1 ? tensor.strides()[across] : length;
    if ((length == 1 || tensor.strides()[along] == 1) && leading >= length) {
      return Matrix{tensor.raw_data(), leading, along == 1, tensor.strides()[0]};
    }
  }
  return {};
}

Tensor readable(const Tensor& tensor, DType operands) {
  Tensor converted = raw::to(tensor, operands);
  const bool is_placed = tensor.device() == Device::cpu || is_aligned(converted.raw_data());
  return is_placed && in_place(converted) ? converted : raw::clone(converted);
}

void run_gemm(Device device, const kernels::Gemm& product) {
  if (product.c.data == nullptr || product.batch * product.m * product.n == 0) return;
  if (!fast::multiply(device, product)) kernels::run(device, &Table::gemm, product);
}

// [batch, m, k] times [batch, k, n]
Tensor batched_matmul(const Tensor& left, const Tensor& right) {
  const DType operands = fast::operand_type(left.device());
  const Tensor a = readable(left, operands), b = readable(right, operands);
  const int64_t batch = a.shape()[0], m = a.shape()[1], k = a.shape()[2], n = b.shape()[2];
  const Tensor y = empty({batch, m, n}, DType::f32, a.device());
  run_gemm(y.device(), {m, n, k, *in_place(a), *in_place(b), {floats(y)}, batch, operands});
  return record(
      "matmul", y, {left, right}, [=, a = Saved(a), b = Saved(b)](const Tensor& dy, Gradients& dx) {
        const Tensor gradient = readable(dy, operands);
        const Matrix g = *in_place(gradient);
        run_gemm(dy.device(), {m, k, n, g, flipped(*in_place(*b)), output(dx, 0), batch, operands});
        run_gemm(dy.device(), {k, n, m, flipped(*in_place(*a)), g, output(dx, 1), batch, operands});
      });
}

Shape batch_of(const Tensor& matrices) {
  return Shape(std::span(matrices.shape().begin(), matrices.shape().end() - 2));
}

Shape joined(Shape batch, int64_t rows, int64_t columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

}  // namespace

Autocast::Autocast(DType operands, DType activations)
    : outer_operands_(autocast.operands), outer_activations_(autocast.activations) {
  LOCKSTEP_REQUIRE(is_floating(operands), "Autocast takes f32 or bf16, not {}",
                   to_string(operands));
  LOCKSTEP_REQUIRE(
      activations == DType::f32 || activations == operands,
      "Autocast: activations are f32, or bf16 along with the operands, but {} were asked "
      "for with {} operands",
      to_string(activations), to_string(operands));
  autocast = {operands, activations};
}

Autocast::~Autocast() { autocast = {outer_operands_, outer_activations_}; }

Tensor matmul(const Tensor& a, const Tensor& b) {
  require_floats("matmul", "first factor", a);
  require_floats("matmul", "second factor", b);
  raw::require_same_device("matmul", a, b);
  LOCKSTEP_REQUIRE(a.dim() > 0 && b.dim() > 0 && a.size(-1) == b.size(b.dim() == 1 ? 0 : -2),
                   "matmul: the shapes {} and {} do not fit: the first needs as many columns as "
                   "the second has rows",
                   to_string(a.shape()), to_string(b.shape()));
  if (b.dim() == 1) return matmul(a, b.unsqueeze(1)).squeeze(-1);
  if (a.dim() == 1) return matmul(a.unsqueeze(0), b).squeeze(-2);
  const int64_t m = a.size(-2), k = a.size(-1), n = b.size(-1);
  const Shape batch = raw::broadcast_shape("matmul", batch_of(a), batch_of(b));
  const int64_t count = batch.numel();
  // With one right-hand matrix, the whole batch is one tall product.
  const Tensor y = b.dim() == 2
                       ? batched_matmul(a.reshape({1, count * m, k}), b.reshape({1, k, n}))
                       : batched_matmul(a.expand(joined(batch, m, k)).reshape({count, m, k}),
                                        b.expand(joined(batch, k, n)).reshape({count, k, n}));
  return y.reshape(joined(batch, m, n));
}

Tensor linear(const Tensor& input, const Tensor& weight, const Tensor& bias,
              Activation activation) {
  LOCKSTEP_REQUIRE(weight.dim() == 2, "linear: the weight must be [out, in], but has the shape {}",
                   to_string(weight.shape()));
  const int64_t m = rows_of("linear", input).count, n = weight.shape()[0], k = weight.shape()[1];
  LOCKSTEP_REQUIRE(
      input.shape().back() == k,
      "linear: the input has {} features (shape {}) but the weight expects {} (shape {})",
      input.shape().back(), to_string(input.shape()), k, to_string(weight.shape()));
  if (const auto y = fast::linear(input, weight, bias, activation)) return *y;
  const DType operands = fast::operand_type(input.device());
  const Tensor x = raw::to(dense("linear", input), operands);
  const Tensor w = raw::to(dense("linear", "weight", weight, input), operands);
  const Tensor b = dense_vector("linear", "bias", bias, n, input);
  const Tensor inputs[] = {input, weight, bias};
  const bool is_recorded = autograd::is_recorded(inputs);

  Shape shape = input.shape();
  shape[shape.size() - 1] = n;
  Tensor y = empty(shape, DType::f32, x.device());
  const Tensor before =
      is_recorded && activation == Activation::gelu_tanh ? empty_like(y) : Tensor();
  run_gemm(y.device(), {m,
                        n,
                        k,
                        row_major(x, k),
                        flipped(row_major(w, k)),
                        {floats(y)},
                        1,
                        operands,
                        floats(b),
                        activation,
                        floats(before)});
  if (!is_recorded) return y;

  autograd::Backward backward = [=, x = Saved(x), w = Saved(w),
                                 kept = Saved(activation == Activation::relu ? y : before)](
                                    const Tensor& dy, Gradients& dx) {
    const Tensor dz = through_activation(activation, *kept, dy);
    if (const kernels::Output db = output(dx, 2); db.data != nullptr) {
      kernels::run(dz.device(), &Table::reduce, kernels::ReduceOps::id<kernels::op::Add>, {1, m, n},
                   DType::f32, dz.raw_data(), db.data, db.accumulate);
    }
    const Tensor rounded = aligned(raw::to(dz, operands));
    const Matrix g = row_major(rounded, n);
    run_gemm(dz.device(), {m, k, n, g, row_major(*w, k), output(dx, 0), 1, operands});
    run_gemm(dz.device(), {n, k, m, flipped(g), row_major(*x, k), output(dx, 1), 1, operands});
  };
  return record("linear", std::move(y), inputs, std::move(backward));
}

}  // namespace lockstep
