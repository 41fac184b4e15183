// Matrix products: cuBLAS, followed by one pass for bias and activation. A product so small that
// launches are its whole cost gets a single kernel of our own, and never loads cuBLAS.
#include "lockstep/kernels/cuda/fast/kernels.h"
#include "lockstep/kernels/cuda/launch.cuh"

namespace lockstep::kernels::cuda {
namespace {

LOCKSTEP_DEVICE float activate(Activation activation, float x) {
  if (activation == Activation::relu) return op::Relu::value(x, 0);
  return activation == Activation::gelu_tanh ? op::GeluTanh::value(x, 0) : x;
}

template <class T>
LOCKSTEP_DEVICE float element_of(const Matrix& matrix, int64_t item, int64_t row, int64_t column) {
  const int64_t offset =
      matrix.transposed ? column * matrix.leading + row : row * matrix.leading + column;
  return convert<float>(static_cast<const T*>(matrix.data)[item * matrix.batch_stride + offset]);
}

template <class T>
LOCKSTEP_KERNEL tiny_product_kernel(Product p, Epilogue epilogue) {
  for (const int64_t job : jobs(p.batch * p.m * p.n)) {
    const int64_t column = job % p.n, row = job / p.n % p.m, item = job / p.n / p.m;
    float sum = 0;
    for (int64_t i = 0; i < p.k; ++i) {
      sum = __fmaf_rn(element_of<T>(p.a, item, row, i), element_of<T>(p.b, item, i, column), sum);
    }
    if (epilogue.bias != nullptr) sum += epilogue.bias[column];
    const int64_t offset = item * p.c_batch_stride + row * p.c_leading + column;
    if (epilogue.before_activation != nullptr) epilogue.before_activation[offset] = sum;
    store_one(p.c, offset, activate(epilogue.activation, sum));
  }
}

void multiply_tiny(const Context& context, const Product& p, const Epilogue& epilogue) {
  launch(context, p.batch * p.m * p.n,
         p.operands == DType::bf16 ? tiny_product_kernel<BFloat16> : tiny_product_kernel<float>, p,
         epilogue);
}

template <class T>
LOCKSTEP_KERNEL epilogue_kernel(Rows rows, Epilogue epilogue, const T* sums, float* y) {
  for (const int64_t n : jobs(quad_count(rows))) {
    const QuadPlace at = place_quad(rows, n);
    Quad<float> quad = converted<float>(load(sums + at.offset, at.left));
    if (epilogue.bias != nullptr) {
      const Quad<float> bias = epilogue.channels == 0
                                   ? load(epilogue.bias + at.column, at.left)
                                   : load(epilogue.bias + at.row % epilogue.channels, 4, 0.f, 0);
      for (int i = 0; i < 4; ++i) quad[i] += bias[i];
    }
    if (epilogue.before_activation != nullptr) {
      store(epilogue.before_activation + at.offset, at.left, quad);
    }
    for (int i = 0; i < 4; ++i) quad[i] = activate(epilogue.activation, quad[i]);
    store(y + at.offset, at.left, quad);
  }
}

void gemm(const Context& context, const Gemm& g) {
  const Product product{g.m, g.n, g.k, g.a, g.b, g.c, g.n, g.m * g.n, g.batch, g.operands};
  const Epilogue epilogue{g.bias, 0, g.activation, g.before_activation};
  if (is_tiny_product(g.m, g.n, g.k)) return multiply_tiny(context, product, epilogue);
  multiply(context, product);
  apply_epilogue(context, {g.batch * g.m, g.n}, epilogue, g.c.data);
}

void conv_epilogue(const Context& context, const Conv& c, DType dtype, const void* sums,
                   const float* bias, Activation activation, float* y) {
  const Rows planes{c.batch * c.out_channels, c.y.out * c.x.out};
  const Epilogue epilogue{bias, c.out_channels, activation, nullptr};
  if (dtype == DType::f32) return apply_epilogue(context, planes, epilogue, y);
  launch(context, quad_count(planes), epilogue_kernel<BFloat16>, planes, epilogue,
         static_cast<const BFloat16*>(sums), y);
}

}  // namespace

void multiply(const Context& context, const Product& product) {
  if (product.batch * product.m * product.n == 0) return;
  if (is_tiny_product(product.m, product.n, product.k)) return multiply_tiny(context, product, {});
  multiply_in_cublas(context, product);
}

void apply_epilogue(const Context& context, Rows rows, const Epilogue& epilogue, float* y) {
  if (epilogue.bias == nullptr && epilogue.activation == Activation::none &&
      epilogue.before_activation == nullptr) {
    return;
  }
  launch(context, quad_count(rows), epilogue_kernel<float>, rows, epilogue, y, y);
}

void add_gemm(Table& table) { table.gemm = gemm; }
void add_conv_epilogue(FastTable& table) { table.conv_epilogue = conv_epilogue; }

}  // namespace lockstep::kernels::cuda
