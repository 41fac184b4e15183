#include "lockstep/dist/ddp/notices.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "lockstep/kernels/log.h"
#include "lockstep/tensor/detail/storage.h"

namespace lockstep::dist::detail {

// A number that has changed is sent negated, so that only the first such rank speaks.
void RowsCheck::report(const GradientBuffer& total, int64_t elements, int64_t rows) {
  if (elements == 0 || rows == 0 || has_noticed_) return;
  const auto per_row =
      static_cast<float>(static_cast<double>(elements) / static_cast<double>(rows));
  has_changed_ = std::exchange(per_row_, per_row) != per_row;
  total.own_check().fill(has_changed_ ? -per_row : per_row);
}

void RowsCheck::compare(const GradientBuffer& total, int rank) {
  if (!std::exchange(has_changed_, false)) return;
  const std::vector<float> all =
      raw::slice(total.summary(), 0, GradientBuffer::kChecks, INT64_MAX).to_vector();
  const auto other = std::find_if(all.begin(), all.end(), [&](float theirs) {
    return theirs != 0 && std::abs(theirs) != per_row_;
  });
  has_noticed_ = other != all.end();
  const auto is_negated = [](float theirs) { return theirs < 0; };
  if (!has_noticed_ || std::any_of(all.begin(), all.begin() + rank, is_negated)) return;
  log_notice(fmt::format(
      "loss.backward() takes the input's first dimension for its rows, but the model has {} "
      "elements for each such row on rank {}, and {} on rank {}. If the rows come second, or the "
      "loss is a mean over tokens, the gradient depends on the number of ranks. Call "
      "ddp.backward(mean_loss, weight) with the number that the loss is the mean of",
      per_row_, rank, std::abs(*other), other - all.begin()));
}

void OutsideLeaves::find(std::span<Node* const> leaves) {
  leaves_.clear();
  for (const Node* leaf : leaves) {
    if (leaf->listener == nullptr) leaves_.push_back(leaf);
  }
}

void OutsideLeaves::mark_gradients() {
  for (const Node* leaf : leaves_) {
    if (leaf->has_grad) leaf->grad.state().storage->is_one_ranks = true;
  }
  leaves_.clear();
}

}  // namespace lockstep::dist::detail
