// Lockstep's matrix product beside Eigen's, on one thread, and the processor's peak. One JSON line
// per shape. It is built for this very processor, which is Eigen's best case.
#include <fmt/format.h>
#include <lockstep/lockstep.h>

#include <Eigen/Core>
#include <chrono>

namespace {

using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

// Of the fastest of 30 calls.
double gigaflops(double operations, const std::function<void()>& call) {
  double best = 0;
  for (int i = 0; i < 30; ++i) {
    const auto start = std::chrono::steady_clock::now();
    call();
    const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, operations / time.count());
  }
  return best;
}

// Enough independent multiply-adds to fill the pipelines, with no memory traffic.
double peak_gigaflops() {
  using namespace Eigen::internal;
  using Packet = packet_traits<float>::type;
  constexpr int kChains = 12, kLength = 100'000, kLanes = packet_traits<float>::size;
  volatile float opaque = 0.5f;
  return gigaflops(2.0 * kChains * kLength * kLanes, [&] {
    const Packet half = pset1<Packet>(float{opaque});
    Packet chains[kChains];
    for (Packet& chain : chains) chain = pset1<Packet>(float{opaque});
    for (int i = 0; i < kLength; ++i) {
#pragma GCC unroll 12
      for (Packet& chain : chains) chain = pmadd(chain, half, half);
    }
    for (const Packet& chain : chains) opaque = pfirst(chain) / 2;
  });
}

// The three products of a linear layer's forward and backward pass.
void compare_layer(int64_t rows, int64_t in, int64_t out, double peak) {
  using namespace lockstep;
  const Tensor x = randn({rows, in}), w = randn({out, in}), dy = randn({rows, out});
  const auto mapped = [](const Tensor& t) {
    return Eigen::Map<Matrix>(t.data<float>(), t.size(0), t.size(1));
  };
  Matrix y(rows, out), dx(rows, in), dw(out, in);
  const auto operations = static_cast<double>(6 * rows * in * out);
  const double ours = gigaflops(operations, [&] {
    linear(x, w);
    matmul(dy, w);
    matmul(dy.transpose(0, 1), x);
  });
  const double eigens = gigaflops(operations, [&] {
    y.noalias() = mapped(x) * mapped(w).transpose();
    dx.noalias() = mapped(dy) * mapped(w);
    dw.noalias() = mapped(dy).transpose() * mapped(x);
  });
  fmt::print(R"({{"shape": "{} x {} x {}", "lockstep": {:.1f}, "eigen": {:.1f}, "peak": {:.1f}}})"
             "\n",
             rows, in, out, ours, eigens, peak);
}

}  // namespace

int main() {
  lockstep::set_num_threads(1);
  const double peak = peak_gigaflops();
  compare_layer(64, 784, 512, peak);
  compare_layer(64, 9216, 128, peak);
  compare_layer(1024, 256, 1024, peak);
  compare_layer(1024, 1024, 256, peak);
}
