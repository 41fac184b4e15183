#pragma once

#include <memory>
#include <vector>

#include "lockstep/autograd/detail/node.h"

namespace lockstep::dist::detail {

// This thread's calls of all_gather_rows whose backward pass is still to come. Those passes
// communicate, so every rank must run them all, and send no bucket before the last.
class Gathers {
 public:
  static Gathers& of_this_thread();

  void add(const Tensor& gathered);
  // What to call backward on: the loss, which may be undefined, and with it every gather since the
  // last pass. Other ranks' losses may need this rank's rows, whatever its own weight.
  Tensor root_for(const Tensor& loss, double weight);

  // `unseeded` is the part of the loss's weight that the pass's seed does not carry.
  void begin_pass(float unseeded);
  float unseeded_weight() const { return unseeded_; }
  bool hold_buckets() const { return to_come_ > 0; }
  void note_backward();
  void end_pass();

  // Set while a Trainer runs a function that it may skip or repeat on some ranks.
  bool are_refused = false;

 private:
  std::vector<Tensor> recent_;
  std::vector<std::weak_ptr<lockstep::detail::Node>> alive_;
  int to_come_ = 0;
  float unseeded_ = 1;
};

}  // namespace lockstep::dist::detail
