// 7. The ranks train a small network, and must follow one process that has all the rows.

#include "checks/check.h"

namespace course {
namespace {

constexpr int kDdpSteps = 3;
// Each rank's rows, in the first step. A share that is not empty grows by one in each step.
const std::vector<std::vector<int64_t>> kRowsByRank = {
    {6}, {4, 4}, {7, 1}, {4, 3, 3}, {2, 0, 5}, {1, 1, 1, 0, 0}, {9, 2, 0, 4, 1, 30, 3}};

using Tensors = std::vector<Tensor>;

int64_t rows_of_rank(const Case& task, int step, int rank) {
  const int64_t first = kRowsByRank[task.option][rank];
  return first == 0 ? 0 : first + step;
}

Tensors first_weights(int rank) {
  const uint64_t seed = 10 * static_cast<uint64_t>(rank);
  return {noise({5, 3}, seed), noise({5}, seed + 1), noise({2, 5}, seed + 2)};
}

// Of the mean loss over the rows that the ranks from `first` to `last` hold in this step.
Tensors mean_gradients(const Tensors& weights, const Case& task, int step, int first, int last) {
  Tensors rows, leaves, gradients;
  for (int rank = first; rank <= last; ++rank) {
    rows.push_back(noise({rows_of_rank(task, step, rank), 5}, 100 * (step + 1) + rank));
  }
  const Tensor batch = cat(rows);
  for (const Tensor& weight : weights) leaves.push_back(weight.clone().requires_grad_());
  if (batch.size(0) > 0) {
    const Tensor hidden = tanh(linear(batch.slice(1, 0, 3), leaves[0], leaves[1]));
    mse_loss(linear(hidden, leaves[2]), batch.slice(1, 3)).backward();
  }
  for (const Tensor& leaf : leaves) {
    gradients.push_back(batch.size(0) > 0 ? leaf.grad().clone() : zeros(leaf.shape()));
  }
  return gradients;
}

Tensor joined(const Tensors& tensors) {
  Tensors flat;
  for (const Tensor& each : tensors) flat.push_back(each.flatten());
  return cat(flat).clone();
}

void descend(const Tensors& weights, const Tensors& gradients) {
  for (size_t i = 0; i < weights.size(); ++i) weights[i].sub_(0.1 * gradients[i]);
}

NamedTensors train_with_ddp(Ranks& ranks, const Case& task) {
  const Tensors weights = first_weights(ranks.rank());
  synchronize_weights(ranks, weights);
  NamedTensors results{{"weights", joined(weights)}};
  for (int step = 0; step < kDdpSteps; ++step) {
    const Tensors gradients = mean_gradients(weights, task, step, ranks.rank(), ranks.rank());
    average_gradients(ranks, gradients, rows_of_rank(task, step, ranks.rank()));
    results.set(text("gradients", step), joined(gradients));
    descend(weights, gradients);
  }
  return results;
}

std::string cause_of_gradients(const Tensor& found, const Tensors& weights, const Case& task,
                               int step, int rank) {
  const auto own = [&](int of) { return joined(mean_gradients(weights, task, step, of, of)); };
  const Tensor plain_sum = zeros_like(found), weighted_sum = zeros_like(found);
  for (int other = 0; other < task.ranks; ++other) {
    plain_sum.add_(own(other));
    weighted_sum.add_(own(other) * static_cast<double>(rows_of_rank(task, step, other)));
  }
  if (agree(found, own(rank))) {
    return "the rank still has its own gradient. `g = g * 2` makes a new tensor: write in place, "
           "with mul_, div_ or copy_.";
  }
  if (agree(found, plain_sum / task.ranks)) {
    return "a mean of means, which counts a row of a small share for more than one of a large "
           "share. Weigh each rank by its rows, and divide by the rows of all ranks.";
  }
  if (agree(found, plain_sum) || agree(found, weighted_sum)) {
    return "the ranks' gradients are summed, but not divided by the rows of all ranks.";
  }
  return "the weights of the mean are off. Each rank's is its rows over the rows of all ranks, "
         "which change from step to step. Mind that a division of integers rounds down.";
}

void judge_ddp(const Case& task, const Outcome& outcome) {
  const Tensors weights = first_weights(0);
  for (int rank = 0; rank < task.ranks; ++rank) {
    const std::string problem = difference(outcome.results[rank]["weights"], joined(weights), 0);
    if (problem.empty()) continue;
    fail(text("After synchronize_weights, rank ", rank, " lacks rank 0's weights: ", problem, "."),
         "not every tensor is broadcast from rank 0.");
  }
  for (int step = 0; step < kDdpSteps; ++step) {
    const Tensors wanted = mean_gradients(weights, task, step, 0, task.ranks - 1);
    for (int rank = 0; rank < task.ranks; ++rank) {
      const Tensor& found = outcome.results[rank][text("gradients", step)];
      const std::string problem = difference(found, joined(wanted));
      if (problem.empty()) continue;
      fail(text("In step ", step + 1, ", rank ", rank,
                " lacks the gradient of the whole batch: ", problem, "."),
           cause_of_gradients(found, weights, task, step, rank));
    }
    descend(weights, wanted);
  }
  // The model once at the start and once a step, and a count of rows for each tensor.
  const int64_t enough = (kDdpSteps + 1) * (4 * joined(weights).numel() + 8 * std::ssize(weights));
  for (int rank = 0; rank < task.ranks; ++rank) {
    const int64_t bytes = outcome.bytes_in_collectives(rank);
    if (bytes <= enough) continue;
    fail(text("Rank ", rank, " gives collectives ", bytes, " bytes, where ", enough, " will do."),
         "a gradient is sent more than once in a step.");
  }
}

}  // namespace

Check ddp_check() {
  std::vector<Case> cases;
  for (const auto& rows : kRowsByRank) {
    cases.push_back({.ranks = static_cast<int>(rows.size()), .option = std::ssize(cases)});
  }
  return {.name = "ddp",
          .title = "DDP with unequal shares",
          .cases = cases,
          .describe =
              [](const Case& task) {
                std::string rows;
                for (const int64_t count : kRowsByRank[task.option]) rows += text(", ", count);
                return text("With ", counted(task.ranks, "rank"), " and shares of", rows.substr(1),
                            " rows in step 1");
              },
          .on_rank = train_with_ddp,
          .judge = judge_ddp,
          .cause_of_errors = "tensors of different dtypes meet. item() makes a number of one."};
}

}  // namespace course
