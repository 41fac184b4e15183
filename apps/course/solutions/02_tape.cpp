// 2. A small tape. The task is in 02_tape.md.

#include "checks/exercises.h"

namespace course {

// Each op appends one node, and returns its place.
int variable(Tape& tape, double value) {
  tape.push_back({value, {}});
  return static_cast<int>(tape.size()) - 1;
}

int add(Tape& tape, int a, int b) {
  tape.push_back({tape[a].value + tape[b].value, {{a, 1}, {b, 1}}});
  return static_cast<int>(tape.size()) - 1;
}

int multiply(Tape& tape, int a, int b) {
  // BEGIN SOLUTION
  const double left = tape[a].value, right = tape[b].value;
  tape.push_back({left * right, {{a, right}, {b, left}}});
  return static_cast<int>(tape.size()) - 1;
  // END SOLUTION
}

// Returns d output / d node, for every node of the tape.
std::vector<double> backward(const Tape& tape, int output) {
  // BEGIN SOLUTION
  std::vector<double> gradients(tape.size());
  gradients[output] = 1;
  for (int node = output; node >= 0; --node) {
    for (const Input& input : tape[node].inputs) {
      gradients[input.node] += input.slope * gradients[node];
    }
  }
  return gradients;
  // END SOLUTION
}

}  // namespace course
