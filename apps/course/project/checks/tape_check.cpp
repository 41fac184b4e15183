// 2. Small formulas whose derivatives are known.

#include <cmath>

#include "checks/check.h"

namespace course {
namespace {

// x is 3 and y is 5.
struct Formula {
  const char* words;
  int (*record)(Tape& tape, int x, int y);
  double value, by_x, by_y;
  const char* cause;
};

constexpr const char* kOverwritten =
    "a gradient is overwritten. A node that is used twice gets a part from each use: add them "
    "with +=.";

constexpr Formula kFormulas[] = {
    {"x + y", [](Tape& t, int x, int y) { return add(t, x, y); }, 8, 1, 1,
     "the output's own gradient must start at 1, and all others at 0."},
    {"x * y", [](Tape& t, int x, int y) { return multiply(t, x, y); }, 15, 5, 3,
     "the slopes are swapped or not used. The slope for one factor is the value of the other."},
    {"(x + 1) * y", [](Tape& t, int x, int y) { return multiply(t, add(t, x, variable(t, 1)), y); },
     20, 5, 4,
     "the tape is walked from its start, or a slope is not multiplied by the node's gradient. Go "
     "from the output back to node 0, so that a node's gradient is whole before it is passed on."},
    {"x * x", [](Tape& t, int x, int) { return multiply(t, x, x); }, 9, 6, 0, kOverwritten},
    {"u * u + u, where u = x * y",
     [](Tape& t, int x, int y) {
       const int u = multiply(t, x, y);
       return add(t, multiply(t, u, u), u);
     },
     240, 155, 93, "a node's gradient is passed on before all its uses have added to it."},
    {"x * y, with more recorded after it",
     [](Tape& t, int x, int y) {
       const int output = multiply(t, x, y);
       multiply(t, output, x);
       return output;
     },
     15, 5, 3, "the walk starts with a 1 at the tape's last node. Start at `output`."},
    {"x doubled 50 times, by adding it to itself",
     [](Tape& t, int x, int) {
       for (int i = 0; i < 50; ++i) x = add(t, x, x);
       return x;
     },
     0x3p50, 0x1p50, 0, kOverwritten},
};

NamedTensors try_tape(Ranks&, const Case& task) {
  const Formula& formula = kFormulas[task.option];
  Tape tape;
  const int x = variable(tape, 3), y = variable(tape, 5), output = formula.record(tape, x, y);
  if (output < 0 || output >= std::ssize(tape) || tape[output].value != formula.value) {
    fail(text("The result is not a node with the value ", formula.value, "."),
         "multiply must append one node that holds the product, and return its place.");
  }
  const std::vector<double> gradients = backward(tape, output);
  if (gradients.size() != tape.size()) {
    fail(text("There are ", gradients.size(), " gradients for ", tape.size(), " nodes."),
         "return one for every node of the tape, with 0 for those that the output does not use.");
  }
  if (gradients[x] != formula.by_x || gradients[y] != formula.by_y) {
    fail(text("The gradients of x and y are ", gradients[x], " and ", gradients[y],
              ", and should be ", formula.by_x, " and ", formula.by_y, "."),
         formula.cause);
  }
  return {};
}

}  // namespace

Check tape_check() {
  std::vector<Case> cases;
  for (int64_t i = 0; i < std::ssize(kFormulas); ++i) cases.push_back({.option = i});
  return {.name = "tape",
          .title = "A small tape",
          .cases = cases,
          .describe =
              [](const Case& task) {
                return text("At x = 3 and y = 5, for ", kFormulas[task.option].words);
              },
          .on_rank = try_tape,
          .cause_of_errors = "a place that is not on the tape."};
}

}  // namespace course
