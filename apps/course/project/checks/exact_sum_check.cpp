// 9. `size` is the number of parts. Every rank count must give the bits of one fixed tree.

#include "checks/check.h"

namespace course {
namespace {

constexpr int64_t kPartLength = 200;

Tensor part_number(int64_t index) { return noise({kPartLength}, index); }

// Even shares, of which the first may be empty.
std::vector<int> owners_of_parts(const Case& task) {
  std::vector<int> owners;
  for (int64_t i = 1; i <= task.size; ++i) {
    owners.push_back(static_cast<int>((i * task.ranks - 1) / task.size));
  }
  return owners;
}

using LeftCount = int64_t (*)(int64_t count);

int64_t left_of_fixed_tree(int64_t count) {
  return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(count - 1)));
}

Tensor bracketed(int64_t begin, int64_t end, LeftCount left) {
  if (end - begin == 1) return part_number(begin);
  const int64_t middle = begin + left(end - begin);
  return bracketed(begin, middle, left) + bracketed(middle, end, left);
}

// The largest subtrees that lie wholly with `rank`.
int64_t subtrees_with(int rank, const std::vector<int>& owners, int64_t begin, int64_t end) {
  if (owners[begin] == owners[end - 1]) return owners[begin] == rank;
  const int64_t middle = begin + left_of_fixed_tree(end - begin);
  return subtrees_with(rank, owners, begin, middle) + subtrees_with(rank, owners, middle, end);
}

std::string cause_of_bits(const Case& task, const Tensor& found, const Tensor& wanted) {
  if (!agree(found, wanted)) {
    return "this is more than rounding. A part is missing or counted twice, or the sum does not "
           "reach `total` on this rank: write it with copy_, and broadcast it from owners[0].";
  }
  if (task.ranks > 1) {
    return "the sum is right to rounding, but its brackets depend on the ranks, as when each sums "
           "its share and all_reduce adds those. Add two sums only if they are siblings in the "
           "tree over all parts.";
  }
  if (agree(found, bracketed(0, task.size, [](int64_t count) { return count - 1; }), 0)) {
    return "the parts are added from left to right, and not in the tree.";
  }
  return "another tree, such as one cut in the middle. The left side takes the largest power of "
         "two that is less than the count.";
}

void judge_exact_sum(const Case& task, const Outcome& outcome) {
  const Tensor wanted = bracketed(0, task.size, left_of_fixed_tree);
  for (int rank = 0; rank < task.ranks; ++rank) {
    const Tensor& found = outcome.results[rank]["total"];
    const std::string problem = difference(found, wanted, 0);
    if (problem.empty()) continue;
    fail(text("On rank ", rank, ", ", problem, "."), cause_of_bits(task, found, wanted));
  }
  const char* cause =
      "single parts travel. A rank should first add up each subtree that it holds whole, and send "
      "only those sums.";
  for (int rank = 0; rank < task.ranks; ++rank) {
    const int64_t subtrees = subtrees_with(rank, owners_of_parts(task), 0, task.size);
    require_bytes(outcome, rank, subtrees * kPartLength * 4,
                  text(cause, " Hand out the total with broadcast."));
    if (outcome.bytes_in_collectives(rank) <= kPartLength * 4) continue;
    fail(text("Rank ", rank, " gives collectives ", outcome.bytes_in_collectives(rank),
              " bytes, where one broadcast of ", kPartLength * 4, " will do."),
         cause);
  }
}

NamedTensors try_exact_sum(Ranks& ranks, const Case& task) {
  const std::vector<int> owners = owners_of_parts(task);
  std::vector<Tensor> parts(owners.size());
  for (int64_t i = 0; i < task.size; ++i) {
    if (owners[i] == ranks.rank()) parts[i] = part_number(i);
  }
  const Tensor total = zeros({kPartLength});
  exact_sum(ranks, parts, owners, total);
  return {{"total", total}};
}

}  // namespace

Check exact_sum_check() {
  return {.name = "exact_sum",
          .title = "A sum whose bits do not depend on the ranks",
          .cases =
              {{1, 8}, {1, 11}, {1, 1}, {2, 8}, {3, 8}, {2, 11}, {4, 11}, {7, 11}, {5, 3}, {6, 37}},
          .describe =
              [](const Case& task) {
                std::string owners;
                for (const int owner : owners_of_parts(task)) owners += text(' ', owner);
                return text("With ", counted(task.ranks, "rank"), " and ",
                            counted(task.size, "part"), ", owned by", owners);
              },
          .on_rank = try_exact_sum,
          .judge = judge_exact_sum,
          .cause_of_errors =
              "a part that another rank owns is undefined here, and a rank may own none."};
}

}  // namespace course
