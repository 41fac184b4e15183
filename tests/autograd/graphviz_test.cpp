#include "lockstep/autograd/graphviz.h"

#include <algorithm>

#include "lockstep/autograd/autograd.h"
#include "lockstep/autograd/ops.h"
#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace lockstep::autograd {
namespace {

using namespace test;

Tensor drawn_op(const char* name, std::initializer_list<Tensor> inputs) {
  return record(name, zeros({2}), inputs, [](const Tensor&, Gradients&) {});
}

TEST(Graphviz, DrawsEachTensorOnceAndLeavesOutWhatNeedsNoGradient) {
  const Tensor tied = ones({2, 3}).requires_grad_(), unnamed = ones({}).requires_grad_();
  const Tensor hidden = drawn_op("first", {ones({5}), tied});
  const Tensor output = drawn_op("second", {hidden, tied, unnamed});
  EXPECT_EQ(to_graphviz(output, {{"fc.weight", tied}, {"hidden", hidden}, {"other", ones({1})}}),
            R"(digraph autograd {
  node [shape=box, style=filled, fillcolor=white];
  n0 [label="second\n[2]"];
  n1 -> n0;
  n2 -> n0;
  n3 -> n0;
  n1 [label="hidden = first\n[2]"];
  n2 -> n1;
  n2 [label="fc.weight\n[2, 3]", shape=ellipse, fillcolor=lightblue];
  n3 [label="leaf\n[]", shape=ellipse, fillcolor=lightblue];
}
)");
}

TEST(Graphviz, DrawsAGraphDeeperThanTheStack) {
  Tensor x = ones({2}).requires_grad_();
  for (int depth = 0; depth < 100'000; ++depth) x = drawn_op("link", {x});
  const std::string drawing = to_graphviz(x);
  EXPECT_EQ(std::count(drawing.begin(), drawing.end(), '>'), 100'000);
}

TEST(Graphviz, LeavesTheGraphUsableAndRefusesOneThatIsGone) {
  const Tensor x = tensor({1, 2}).requires_grad_();
  const Tensor loss = sum(x * x);
  EXPECT_TRUE(contains(to_graphviz(loss), {"sum"}));
  loss.backward();
  EXPECT_TRUE(close(x.grad(), tensor({2, 4})));
  EXPECT_TRUE(throws([&] { to_graphviz(loss); }, {"freed"}));
  EXPECT_TRUE(throws([] { to_graphviz(ones({2})); }, {"no graph"}));
}

TEST(Graphviz, NamesStayTextInDot) {
  const auto dot = find_tool("dot");
  if (!dot) GTEST_SKIP() << "Graphviz is not installed";
  const Tensor x = ones({2}).requires_grad_();
  const TempDir folder;
  write_file(folder / "graph.dot", to_graphviz(relu(x), {{"a\"]; b [\\N\n&lt;<é>\\", x}}));
  const Outcome drawn = run({*dot, "-Tsvg", folder / "graph.dot"});
  EXPECT_EQ(drawn.code, 0) << drawn;
  EXPECT_TRUE(contains(drawn.out, {">a&quot;]; b [\\N &amp;lt;&lt;é&gt;\\</text>"}));
}

}  // namespace
}  // namespace lockstep::autograd
