// Runs ops with the fast kernels and without, on cases that reach every variant of each, and
// compares the outputs and the gradients.
#include "lockstep/autograd/fast/check.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <future>
#include <mutex>
#include <sstream>

#include "lockstep/autograd/detail/autocast.h"
#include "lockstep/autograd/fast_kernels.h"
#include "lockstep/autograd/ops.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/detail/fast_table.h"
#include "lockstep/kernels/detail/gpu_runtime.h"
#include "lockstep/kernels/gpu.h"
#include "lockstep/kernels/log.h"
#include "lockstep/tensor/random.h"

namespace lockstep::fast {
namespace {

using CaseInputs = std::vector<Tensor>;

struct Case {
  Kernel kernel;
  DType activations;
  std::vector<Shape> shapes;
  Tensor (*function)(const CaseInputs&);
  float tolerance = 0.02f;  // Of a result's largest value. This is five roundings to bf16.
};

// The weight's second gradient is added to its first.
Tensor with_shared_weight(const CaseInputs& x) {
  return cat({lockstep::linear(x[0].to(DType::bf16), x[1]), lockstep::linear(x[0] * 2, x[1])});
}

Tensor with_each_activation(const CaseInputs& x) {
  std::vector<Tensor> outputs;
  for (const Activation each : {Activation::none, Activation::relu, Activation::gelu_tanh})
    outputs.push_back(lockstep::linear(x[0], x[1], x[2], each));
  return cat(outputs);
}

Tensor add_and_normalize(const CaseInputs& x) {
  const auto [sum, y] = add_layer_norm(x[0].to(DType::bf16), x[1], x[2], x[3]);
  return sum + y;
}

Tensor losses_of(const CaseInputs& x) {
  const Tensor labels = (arange(x[0].size(0)) * 5).to(Device::cuda);
  return lockstep::cross_entropy(x[0].to(DType::bf16), labels, {.reduction = Reduction::none});
}

// A case launches no fast kernel but its own, and the product.
std::vector<Case> all_cases() {
  using enum DType;
  const auto layer = [](const CaseInputs& x) {
    return lockstep::linear(x[0], x[1], x[2].detach());
  };
  return {
      {Kernel::product, f32, {{37, 72}, {43, 72}, {43}}, layer},
      {Kernel::product, bf16, {{37, 72}, {43, 72}, {43}}, layer},
      {Kernel::product, bf16, {{37, 72}, {48, 72}}, with_shared_weight},
      {Kernel::activation, bf16, {{70, 8}, {264, 8}, {264}}, with_each_activation},
      // Its gradient arrives in f32.
      {Kernel::activation,
       bf16,
       {{9, 8}, {16, 8}, {16}},
       [](const CaseInputs& x) { return with_each_activation(x).to(f32); }},
      {Kernel::layer_norm, bf16, {{6, 72}, {6, 72}, {72}, {72}}, add_and_normalize},
      {Kernel::layer_norm, bf16, {{3, 1032}, {3, 1032}, {1032}, {1032}}, add_and_normalize},
      {Kernel::layer_norm, bf16, {{2, 2056}, {2, 2056}, {2056}, {2056}}, add_and_normalize},
      {Kernel::cross_entropy, bf16, {{9, 43}}, losses_of, 2e-5f},
      {Kernel::cross_entropy, bf16, {{2, 2059}}, losses_of, 2e-5f},
      {Kernel::attention,
       bf16,
       {{1, 130, 3 * 40}},
       [](const CaseInputs& x) { return self_attention(x[0], 1, {.causal = true}); }},
      {Kernel::attention,
       bf16,
       {{1, 2, 35, 72}, {1, 1, 100, 72}, {1, 1, 100, 72}},
       [](const CaseInputs& x) { return scaled_dot_product_attention(x[0], x[1], x[2]); }},
      {Kernel::conv,
       f32,
       {{2, 8, 9, 9}, {8, 8, 3, 3}, {8}},
       [](const CaseInputs& x) { return lockstep::conv2d(x[0], x[1], x[2], {.padding = 1}); }},
      {Kernel::conv,
       bf16,
       {{2, 8, 9, 9}, {8, 8, 3, 3}},
       [](const CaseInputs& x) { return lockstep::conv2d(x[0], x[1], {}, {.stride = 2}); }},
  };
}

// Set on the thread of a check alone.
struct Trial {
  bool uses_fast_kernels;
  bool was_declined = false;
};
thread_local Trial* trial = nullptr;

// The output, and then the gradients. Values are exact in bf16, so both ways start from the same.
std::vector<std::vector<float>> results_of(const Case& item, Trial& way) {
  trial = &way;
  Generator generator(1);
  const auto draw = [&](const Shape& shape) {
    return randn(shape, generator).to(DType::bf16).to(DType::f32).to(Device::cuda);
  };
  CaseInputs inputs;
  for (const Shape& shape : item.shapes) inputs.push_back(draw(shape).requires_grad_());
  const Autocast precision(item.activations, item.activations);
  const Tensor output = item.function(inputs);
  std::vector<std::vector<float>> results{output.to(DType::f32).to_vector()};
  output.backward(draw(output.shape()).to(output.dtype()));
  for (const Tensor& input : inputs) {
    if (input.grad().defined()) results.push_back(input.grad().to_vector());
  }
  trial = nullptr;
  return results;
}

// Empty if they agree. A gradient may have been rounded to bf16 as well.
std::string difference(const std::vector<float>& got, const std::vector<float>& want,
                       float tolerance, bool is_gradient) {
  const float rounding = is_gradient ? 0x1p-7f : 0;
  float largest = 0;
  for (const float value : want) largest = std::max(largest, std::abs(value));
  for (size_t i = 0; i < want.size(); ++i) {
    if (!(std::abs(got[i] - want[i]) <= tolerance * largest + rounding * std::abs(want[i])))
      return fmt::format("{:.4g} where the plain one gives {:.4g}", got[i], want[i]);
  }
  return {};
}

void compare(Kernel kernel, gpu::KernelCheck& check) {
  for (const Case& item : all_cases()) {
    if (item.kernel != kernel) continue;
    if (item.activations == DType::bf16 && !kernels::fast_table().has_bf16) continue;
    // In this order, or a kernel that writes nothing could find the answer in reused memory.
    Trial with_fast{true}, with_plain{false};
    const auto got = results_of(item, with_fast), want = results_of(item, with_plain);
    LOCKSTEP_REQUIRE(!with_fast.was_declined, "its library has no repeatable way to run the check");
    for (size_t i = 0; i < want.size(); ++i) {
      const std::string found = difference(got.at(i), want[i], item.tolerance, i > 0);
      if (found.empty()) continue;
      check.is_wrong = true;
      fail("it is wrong: {} of a small case has {}", i == 0 ? "the output" : "a gradient", found);
    }
  }
}

bool is_named_plain(const std::string& kernel) {
  const char* list = std::getenv("LOCKSTEP_PLAIN_KERNELS");
  std::istringstream names(list != nullptr ? list : "");
  bool is_named = false;
  for (std::string name; std::getline(names, name, ',');) {
    if (name != "all" && std::count(std::begin(kKernelNames), std::end(kKernelNames), name) == 0) {
      fail<InputError>("LOCKSTEP_PLAIN_KERNELS names {:?}, but takes all, or some of {}", name,
                       fmt::join(kKernelNames, ","));
    }
    is_named |= name == "all" || name == kernel;
  }
  return is_named;
}

struct Verdict {
  std::mutex mutex;
  std::optional<gpu::KernelCheck> check;
  std::atomic<bool> is_usable{false}, is_off{false};
};

Verdict& verdict_of(Kernel kernel) {
  static Verdict verdicts[std::size(kKernelNames)];
  return verdicts[static_cast<size_t>(kernel)];
}

const gpu::KernelCheck& checked(Kernel kernel) {
  Verdict& verdict = verdict_of(kernel);
  const std::lock_guard lock(verdict.mutex);
  if (verdict.check) return *verdict.check;
  gpu::KernelCheck check{kKernelNames[static_cast<size_t>(kernel)]};
  const bool has_bf16 = kernels::fast_table().has_bf16, is_named = is_named_plain(check.kernel);
  // What the program's own queued work throws, such as a bad index, is not the kernel's fault.
  zeros({}, DType::f32, Device::cuda).item();
  try {
    LOCKSTEP_REQUIRE(!is_named, "LOCKSTEP_PLAIN_KERNELS names it");
    LOCKSTEP_REQUIRE(has_bf16 || kernel == Kernel::product || kernel == Kernel::conv,
                     "it needs a card, and a build, of compute capability 8.0 or newer");
    LOCKSTEP_REQUIRE(kernel != Kernel::activation || checked(Kernel::product).problem.empty(),
                     "it needs the fast product");
    // On a new thread, which has none of this one's NoGrad, Autocast or other scopes.
    std::async(std::launch::async, compare, kernel, std::ref(check)).get();
  } catch (const Error& error) {
    check.problem = error.what();
  }
  verdict.is_usable = check.problem.empty();
  return verdict.check.emplace(std::move(check));
}

}  // namespace

bool is_usable(Kernel kernel) {
  if (trial != nullptr) return trial->uses_fast_kernels;
  Verdict& verdict = verdict_of(kernel);
  if (verdict.is_usable) return true;
  // A check must wait for the GPU. A step is recorded only after it has run once.
  if (verdict.is_off || kernels::gpu_runtime().capturing()) return false;
  if (problem_with(kernel).empty()) return true;
  const std::string reason =
      fmt::format("on GPU {}, {}", gpu::selected().value_or(0), problem_with(kernel));
  if (const std::string notice = turn_off(kernel, reason); !notice.empty()) log_notice(notice);
  return false;
}

const std::string& problem_with(Kernel kernel) { return checked(kernel).problem; }

std::string turn_off(Kernel kernel, const std::string& reason) {
  Verdict& verdict = verdict_of(kernel);
  verdict.is_usable = false;
  if (verdict.is_off.exchange(true)) return {};
  return fmt::format("the plain {} kernel takes the place of the fast one: {}",
                     kKernelNames[static_cast<size_t>(kernel)], reason);
}

bool note_taken(bool taken) {
  if (trial != nullptr && !taken) trial->was_declined = true;
  return taken;
}

bool keeps_bf16(Device device) {
  return detail::autocast.activations == DType::bf16 && device == Device::cuda &&
         kernels::fast_table().has_bf16;
}

}  // namespace lockstep::fast

std::vector<lockstep::gpu::KernelCheck> lockstep::gpu::check_fast_kernels() {
  std::vector<KernelCheck> checks(std::size(fast::kKernelNames));
  for (size_t i = 0; i < checks.size(); ++i)
    checks[i] = fast::checked(static_cast<fast::Kernel>(i));
  return checks;
}
