// Lesson 1: backward walks a recorded graph, and finishes the last layer's gradient first.
// See docs/lessons/1-autograd.md.

#include <fmt/ranges.h>

#include "apps/lessons/lesson.h"

using namespace lockstep;

static void differentiate(bool draw) {
  const Tensor x = tensor({3.0f});
  const Tensor first = tensor({2.0f}).requires_grad_();
  const Tensor second = tensor({5.0f}).requires_grad_();
  const auto loss_of = [&] { return sum(pow(second * (first * x) - 20, 2)); };

  const Tensor loss = loss_of();  // Each op also records how to go back through it.
  if (draw) {
    const NamedTensors names = {{"first", first}, {"second", second}};
    return fmt::print("{}", autograd::to_graphviz(loss, names));
  }

  std::vector<std::string> order;
  first.register_hook([&](const Tensor& grad) { return order.emplace_back("first"), grad; });
  second.register_hook([&](const Tensor& grad) { return order.emplace_back("second"), grad; });
  loss.backward();

  // The chain rule by hand. The error is 5 * 2 * 3 - 20 = 10.
  fmt::print("loss = (second * first * x - 20)^2 = {}\n", loss.item());
  fmt::print("d loss / d first  = {}; by hand, 2 * 10 * 5 * 3\n", first.grad().item());
  fmt::print("d loss / d second = {}; by hand, 2 * 10 * 2 * 3\n", second.grad().item());
  lesson::claim(first.grad().item() == 300 && second.grad().item() == 120, "the chain rule");
  fmt::print("The gradients were ready in this order: {}\n", fmt::join(order, ", "));
  lesson::claim(order.front() == "second", "the weight used last is finished first");

  loss_of().backward();
  fmt::print("Without zero_grad, another pass adds to them: {}\n", first.grad().item());
  lesson::claim(first.grad().item() == 600, "gradients add up");
}

int main(int argc, char** argv) {
  bool draw = false;
  cli::Command command("lesson1_autograd", "What backward does");
  command.flag("--graph", draw, "Print the graph in Graphviz's language instead");
  command.action([&] { differentiate(draw); });
  return command.main(argc, argv);
}
