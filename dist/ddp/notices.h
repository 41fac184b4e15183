#pragma once

#include <span>

#include "lockstep/dist/ddp/gradient_buffer.h"

// Signs that the result of a backward pass depends on the number of ranks.
namespace lockstep::dist::detail {

// A plain loss.backward() weighs a loss by the first dimension of the input. That is wrong if the
// ranks differ in another: if the rows come second, or sequences are padded to different lengths.
// So each rank reports its elements per row, in the summary's place for its check.
class RowsCheck {
 public:
  void report(const GradientBuffer& total, int64_t elements, int64_t rows);
  // After the reduction. A rank looks only if its own number has changed, as on a GPU that waits.
  void compare(const GradientBuffer& total, int rank);

 private:
  float per_row_ = 0;
  bool has_changed_ = false, has_noticed_ = false;
};

// The leaves of a pass that no wrapper holds. Their gradients are this rank's alone, which an
// optimizer will remark on unless a collective has touched them by then.
class OutsideLeaves {
 public:
  void find(std::span<Node* const> leaves);
  void mark_gradients();

 private:
  std::vector<const Node*> leaves_;
};

}  // namespace lockstep::dist::detail
