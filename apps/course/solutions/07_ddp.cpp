// 7. DDP with unequal shares. The task is in 07_ddp.md.

#include "checks/exercises.h"

namespace course {

// Called once. Afterwards, every rank has rank 0's weights.
void synchronize_weights(Ranks& ranks, const std::vector<Tensor>& weights) {
  // BEGIN SOLUTION
  for (const Tensor& weight : weights) ranks.broadcast(weight, 0);
  // END SOLUTION
}

// Called in each step, with the gradients of the mean loss over this rank's `rows` rows.
// Afterwards, they are those of the mean loss over all ranks' rows.
void average_gradients(Ranks& ranks, const std::vector<Tensor>& gradients, int64_t rows) {
  // BEGIN SOLUTION
  const Tensor all_rows = tensor<int64_t>({rows});
  ranks.all_reduce(all_rows);
  const double fraction = static_cast<double>(rows) / all_rows.item<double>();
  for (const Tensor& gradient : gradients) ranks.all_reduce(gradient.mul_(fraction));
  // END SOLUTION
}

}  // namespace course
