// 8. `size` is the capacity. The journal shows when each bucket left, and when it was waited for.

#include "checks/check.h"

namespace course {
namespace {

// In the order of backward: 3, 30, 10, 100, 10, 40 and 7 numbers.
const std::vector<Shape> kGradientShapes = {{3}, {3, 10}, {10}, {10, 10}, {10}, {10, 4}, {7}};
const int kGradientCount = static_cast<int>(kGradientShapes.size());

Tensor gradient_of_rank(int index, int rank) {
  return noise(kGradientShapes[index], 100 * rank + index);
}

NamedTensors try_buckets(Ranks& ranks, const Case& task) {
  NamedTensors gradients;
  const auto require_count = [&](int calls, bool is_right) {
    if (is_right) return;
    fail(text("next_gradient is called ", counted(calls, "time"), " for ", kGradientCount,
              " gradients."),
         "each call gives another gradient. Call it `count` times, and keep what it returns.");
  };
  const auto next_gradient = [&] {
    const auto index = static_cast<int>(gradients.size());
    require_count(index + 1, index < kGradientCount);
    ranks.journal().write({.kind = Entry::mark});
    Tensor gradient = gradient_of_rank(index, ranks.rank());
    gradients.set(text(index), gradient);
    return gradient;
  };
  sum_in_buckets(ranks, kGradientCount, next_gradient, task.size);
  require_count(static_cast<int>(gradients.size()), std::ssize(gradients) == kGradientCount);
  return gradients;
}

struct Departures {
  std::vector<int64_t> numbers;  // In each bucket.
  std::vector<int> after;        // How many gradients had been computed when it left.
};

Departures right_departures(int64_t capacity) {
  Departures right;
  int64_t filled = 0;
  for (int index = 0; index < kGradientCount; ++index) {
    filled += kGradientShapes[index].numel();
    if (filled < capacity && index + 1 < kGradientCount) continue;
    right.numbers.push_back(filled);
    right.after.push_back(index + 1);
    filled = 0;
  }
  return right;
}

void require_summed_gradients(const Case& task, const Outcome& outcome, int rank) {
  const Departures right = right_departures(task.size);
  const int last_bucket = right.after.size() > 1 ? right.after.end()[-2] : 0;
  int64_t bytes = 0;
  for (const Shape& shape : kGradientShapes) bytes += 4 * shape.numel();
  for (int index = 0; index < kGradientCount; ++index) {
    const Tensor wanted = zeros(kGradientShapes[index]);
    for (int other = 0; other < task.ranks; ++other) wanted.add_(gradient_of_rank(index, other));
    const Tensor& found = outcome.results[rank][text(index)];
    const std::string problem = difference(found, wanted);
    if (problem.empty()) continue;
    const std::string which = text("On rank ", rank, ", gradient ", index);
    if (!agree(found, gradient_of_rank(index, rank))) {
      fail(text(which, " is not the sum: ", problem, "."),
           "it is copied back from the wrong place in its bucket, or divided.");
    }
    fail(which + " is still the rank's own, and not the sum.",
         index >= last_bucket && outcome.bytes_in_collectives(rank) < bytes
             ? "the last bucket never fills, and so never leaves. Send it after the last gradient."
             : "cat makes a copy, so the sums must be copied back with copy_, after wait().");
  }
}

void require_overlap(const Case& task, const std::vector<Entry>& journal) {
  Departures found;
  int computed = 0;
  for (const Entry& entry : journal) {
    computed += entry.kind == Entry::mark;
    if (entry.kind == Entry::wait && computed < kGradientCount) {
      fail(text("The wait at ", entry.site, " comes after only ", computed, " of ", kGradientCount,
                " gradients, so backward stands still while the bucket travels."),
           "all_reduce, or a wait() straight after all_reduce_async. Keep the Pending, and wait "
           "once the last gradient is computed.");
    }
    if (entry.kind != Entry::collective) continue;
    found.numbers.push_back(entry.sent.numbers);
    found.after.push_back(computed);
  }
  const Departures right = right_departures(task.size);
  const auto list = [](const auto& values) {
    std::string words;
    for (const auto value : values) words += text(words.empty() ? "" : ", ", value);
    return "[" + words + "]";
  };
  if (found.numbers != right.numbers) {
    fail(text("The buckets hold ", list(found.numbers), " numbers, and should hold ",
              list(right.numbers), "."),
         "a bucket takes whole gradients until it holds `capacity` numbers or more, and then "
         "leaves in one call. An empty one does not leave.");
  }
  if (found.after != right.after) {
    fail(text("The buckets leave after ", list(found.after), " gradients, and could after ",
              list(right.after), "."),
         "more gradients are computed first. Start a full bucket before you ask for the next.");
  }
}

}  // namespace

Check buckets_check() {
  return {.name = "buckets",
          .title = "Buckets that overlap",
          .cases = {{2, 40}, {3, 33}, {2, 1000}, {3, 1}, {5, 100}, {1, 57}},
          .describe =
              [](const Case& task) {
                return text("With ", counted(task.ranks, "rank"), ", a capacity of ", task.size,
                            ", and gradients of 3, 30, 10, 100, 10, 40 and 7 numbers");
              },
          .on_rank = try_buckets,
          .judge =
              [](const Case& task, const Outcome& outcome) {
                for (int rank = 0; rank < task.ranks; ++rank) {
                  require_summed_gradients(task, outcome, rank);
                  require_overlap(task, outcome.journals[rank]);
                }
              },
          .cause_of_errors =
              "gradients differ in shape, so flatten them for cat and reshape the pieces on the "
              "way back. And cat takes no empty list."};
}

}  // namespace course
