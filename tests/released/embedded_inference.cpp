// Lockstep inside another program: no launcher, the host's memory, threads, log and files, an op of
// its own, and the ops that the other programs do not use.
#include <lockstep/lockstep.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <cstdio>
#include <sstream>
#include <thread>

namespace ls = lockstep;
using ls::Tensor;

static void check(bool ok, const std::string& what) {
  if (!ok) throw ls::Error("check failed: " + what);
}
static bool near(const Tensor& a, const Tensor& b, float tolerance = 1e-5f) {
  return a.shape() == b.shape() && max(abs(a.detach() - b.detach())).item() <= tolerance;
}

// A kernel of the host's, which writes its gradient in place.
static Tensor mish(const Tensor& input) {
  const Tensor x = input.detach().contiguous(), y = ls::empty_like(x);
  for (int64_t i = 0; i < x.numel(); ++i)
    y.data<float>()[i] = x.data<float>()[i] * std::tanh(std::log1p(std::exp(x.data<float>()[i])));
  return ls::autograd::record(
      "mish", y, {input},
      [x = ls::autograd::Saved(x)](const Tensor& dy, ls::autograd::Gradients& dx) {
        if (!dx.wanted(0)) return;
        const Tensor t = tanh(softplus(*x)),
                     g = (dy * (t + *x * sigmoid(*x) * (1 - t * t))).contiguous();
        const auto target = dx.target(0);
        for (int64_t i = 0; i < g.numel(); ++i)
          target.data[i] = (target.accumulate ? target.data[i] : 0) + g.data<float>()[i];
      });
}

static void ops() {
  const Tensor x = ls::randn({2, 3, 4}).requires_grad_();
  check(near(mish(x), x * tanh(softplus(x))), "mish");
  ls::autograd::gradcheck([](const std::vector<Tensor>& in) { return mish(in[0]); }, {x});
  check(ls::autograd::to_graphviz(sum(mish(x)), {{"x", x}}).find("mish") != std::string::npos,
        "graphviz");
  x.zero_grad();
  x.register_hook([](const Tensor& grad) { return -grad; });
  (2 * x).backward(ls::ones_like(x));
  check(near(x.grad(), ls::full({2, 3, 4}, -2)), "a hook");
  check(near(clamp(x, -0.5, 0.5), minimum(maximum(x, -0.5), 0.5)), "clamp");
  check(near(min(x, 1), -max(-x, 1)) && near(gelu(x), gelu_tanh(x), 1e-2f), "min and gelu");
  check(near(x.permute({2, 0, 1}).select(0, 1), x.slice(2, 1, 2).squeeze(2)), "views");
  check(sum(lt(x, 0)).item() == sum(le(x, 0)).item(), "masks");
  check(near(layer_norm(x), group_norm(x.reshape({6, 4}), 1).reshape({2, 3, 4})), "norms");
  check(near(ls::nn::AvgPool2d({3, 4})(x.unsqueeze(0)).flatten(), mean(x, {1, 2})), "pooling");
  check(near(index_rows(x, ls::tensor<int64_t>({1}))[0], x[1]), "index_rows");
  const Tensor qkv = ls::randn({1, 5, 12});
  const auto parts = qkv.unsqueeze(1).chunk(3, -1);
  check(near(self_attention(qkv, 1, {.scale = 0.3}),
             scaled_dot_product_attention(parts[0], parts[1], parts[2], {.scale = 0.3})[0]),
        "attention");
  const Tensor each = cross_entropy(x[0], ls::tensor<int64_t>({1, -1, 2}),
                                    {.ignore_index = -1, .reduction = ls::Reduction::none});
  check(each[1].item() == 0 && each[0].item() > 0, "ignore_index");
  std::ostringstream text;
  text << ls::tensor({1, 2, 3, 4}, {2, 2}).div_(2);
  check(text.str().find("1.5") != std::string::npos, "printing");
}

int main() {
  try {
    std::string logged;
    ls::set_log_sink([&](std::string_view message) { logged += message; });
    ls::log_notice("hello");
    ls::set_log_sink({});
    check(logged.find("hello") != std::string::npos, "the log sink");
    ls::set_num_threads(1);
    check(ls::usable_cores() >= 1 && *ls::cpu_variant() &&
              ls::gpu::available() == ls::gpu::survey().problem.empty(),
          "the machine");
    ops();

    const auto build = [](ls::nn::Sequential& m) {
      m.append<ls::nn::Linear>(8, 32), m.append<ls::nn::Apply<mish>>(),
          m.append<ls::nn::Linear>(32, 3);
    };
    ls::nn::Sequential trained, served;
    build(trained), build(served);
    // As from a resource that is compiled into the program.
    served.load_state_dict(
        ls::parse_safetensors(ls::Bytes::copy_of(ls::serialize_safetensors(trained.state_dict())),
                              "the resource")
            .tensors);
    served.eval();
    std::vector<float> frame = ls::randn({4, 8}).to_vector();
    const Tensor input = ls::from_blob(frame.data(), {4, 8}), expected = trained(input).detach();
    std::atomic<int> wrong = 0;
    {
      std::vector<std::jthread> threads;
      for (int i = 0; i < 4; ++i)
        threads.emplace_back([&] {
          const ls::NoGrad no_grad;
          for (int call = 0; call < 200; ++call)
            wrong += ls::is_grad_enabled() || !near(served(input), expected, 0);
        });
    }
    check(wrong == 0, "four threads");
    {
      const ls::Autocast precision(ls::DType::bf16);
      check(near(served(input), expected, 0.05f) && !near(served(input), expected, 0), "bf16");
    }

    const auto path =
        std::filesystem::temp_directory_path() / ("embedded." + std::to_string(getpid()) + ".npy");
    save_npy(path, expected);
    check(near(ls::load_npy(path), expected, 0) &&
              near(ls::open_npy(path).row_range(1, 2, ls::DType::f32), expected.slice(0, 1, 3), 0),
          "npy");
    std::filesystem::remove(path);
    try {
      ls::load_safetensors(path);
      check(false, "a missing file");
    } catch (const ls::InputError&) {
    }
    ls::synchronize(ls::Device::cpu);
    ls::empty_cache(ls::Device::cpu);
    check(ls::memory_stats(ls::Device::cpu).peak_tensor_bytes > 0, "memory_stats");
    std::puts("embedded_inference: ok");
  } catch (const std::exception& error) {
    return ls::dist::report_error(error);
  }
}
