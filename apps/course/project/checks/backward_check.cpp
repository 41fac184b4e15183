// 1. The student's gradients against those of Lockstep's autograd.

#include "checks/check.h"

namespace course {
namespace {

constexpr int64_t kLayerInputs = 4;

LayerGradients gradients_by_autograd(const LayerGradients& at, const Tensor& dy, bool with_relu) {
  const auto leaf = [](const Tensor& value) { return value.clone().requires_grad_(); };
  const Tensor x = leaf(at.x), weight = leaf(at.weight), bias = leaf(at.bias);
  const Tensor z = matmul(x, weight) + bias;
  (with_relu ? relu(z) : z).backward(dy);
  return {x.grad(), weight.grad(), bias.grad()};
}

LayerGradients gradients_by_student(const LayerGradients& at, const Tensor& dy) {
  try {
    return layer_backward(at.x, at.weight, at.bias, dy);
  } catch (const Error& error) {
    if (std::string_view(error.what()).find("u8") == std::string_view::npos) throw;
    fail(text("Your code throws: ", error.what()),
         "gt gives bytes, which do not mix with floats. Use where(mask, a, 0) in place of a * "
         "mask.");
  }
}

// `size` is the number of rows, and `option` that of outputs.
NamedTensors try_backward(Ranks&, const Case& task) {
  const LayerGradients at{noise({task.size, kLayerInputs}, 1),
                          noise({kLayerInputs, task.option}, 2), noise({task.option}, 3)};
  const Tensor dy = noise({task.size, task.option}, 4);
  const LayerGradients right = gradients_by_autograd(at, dy, true);
  const LayerGradients without_relu = gradients_by_autograd(at, dy, false);
  const LayerGradients found = gradients_by_student(at, dy);

  const auto compare = [&](const char* name, Tensor LayerGradients::* member, const char* cause) {
    const Tensor& own = found.*member;
    if (!own.defined()) fail(text("The gradient of ", name, " is missing."), "return all three.");
    const std::string problem = difference(own, right.*member);
    if (problem.empty()) return;
    if (agree(own, without_relu.*member)) {
      cause = "the relu is left out. Where its input was not above 0, no gradient passes.";
    } else if (agree(own * static_cast<double>(task.size), right.*member)) {
      cause = "a mean over the rows, where a sum belongs. Any averaging is already in dy.";
    }
    fail(text("In the gradient of ", name, ", ", problem, "."), cause);
  };
  compare("bias", &LayerGradients::bias,
          "the bias is added to every row, so its gradient is dz summed over dimension 0. And the "
          "relu's mask comes from z, not from x or dy.");
  compare("weight", &LayerGradients::weight,
          "a missing transpose, or factors in the wrong order. weight[i][o] meets x[r][i] in "
          "z[r][o], for every row r.");
  compare("x", &LayerGradients::x,
          "a missing transpose, or factors in the wrong order. x[r][i] meets weight[i][o] in "
          "z[r][o], for every output o.");
  return {};
}

}  // namespace

Check backward_check() {
  return {.name = "backward",
          .title = "A backward function",
          .cases = {{1, 4, 4}, {1, 5, 3}, {1, 1, 7}, {1, 9, 1}},
          .describe =
              [](const Case& task) {
                return text("With ", counted(task.size, "row"), ", ", kLayerInputs, " inputs and ",
                            counted(task.option, "output"));
              },
          .on_rank = try_backward,
          .cause_of_errors =
              "a missing transpose. Each gradient has the shape of what it is the gradient of."};
}

}  // namespace course
