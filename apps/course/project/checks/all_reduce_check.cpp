// 5 and 6. Both must give the sum, and each has its own budget of hops and bytes.

#include <cmath>

#include "checks/check.h"
#include "checks/draw.h"

namespace course {
namespace {

// The case's option. Under kMarked rank r has 4^r everywhere, so the digits of a result in base 4
// count how often each rank is in it. kNoisy finds pieces that land in the wrong place.
constexpr int64_t kMarked = 0, kNoisy = 1;

Tensor numbers_of_rank(const Case& task, int rank) {
  if (task.option == kTraceable) return traceable_numbers(task.size, rank);
  return task.option == kNoisy ? noise({task.size}, rank) : full({task.size}, 1 << 2 * rank);
}

[[noreturn]] void explain_marks(const Case& task, int rank, const std::vector<float>& found,
                                float wanted) {
  int64_t first = 0;
  while (found[first] == wanted) ++first;
  const float value = found[first];
  const std::string where = text("On rank ", rank, ", data[", first, "]");
  if (!(value >= 1 && value < std::pow(4, task.ranks)) || value != std::floor(value)) {
    fail(text(where, " is ", value, ", which is no sum of the ranks' numbers."),
         "memory from empty_like is used before anything was received into it, or the sum is "
         "divided, or added to again and again.");
  }
  std::string terms;
  bool repeated = false;
  for (int other = 0; other < task.ranks; ++other) {
    const int64_t times = std::llround(value) >> 2 * other & 3;
    if (times == 0) continue;
    terms += text(terms.empty() ? "" : " + ", times > 1 ? text(times, " x ") : "", "rank ", other,
                  "'s value");
    repeated |= times > 1;
  }
  const std::string what =
      text(where, " holds ", repeated ? "" : "only ", terms, ", and should be the sum over ",
           task.ranks == 1   ? "rank 0 alone"
           : task.ranks == 2 ? "ranks 0 and 1"
                             : text("ranks 0 to ", task.ranks - 1),
           ".");
  if (repeated) {
    fail(what,
         "a finished sum is added where it should be copied, or a piece is added to the wrong "
         "one. Add only in the first half of the hops.");
  }
  if (first > 0 && task.size - first < task.ranks && value == static_cast<float>(1 << 2 * rank)) {
    fail(what + " It is at the tensor's end, and was never added to.",
         "the last chunk is left out or cut short. The length need not divide evenly, so the "
         "chunks must differ in length and reach the end.");
  }
  fail(what,
       "what arrives is copied where it should be added, or never reaches `data`; or there are too "
       "few hops, or a hop sends the wrong piece. `a = a + b` makes a new tensor: use a.add_(b). "
       "./course draw shows each hop.");
}

void require_sum(const Case& task, const Outcome& outcome) {
  require_own_messages(outcome);
  const Tensor wanted = zeros({task.size});
  for (int rank = 0; rank < task.ranks; ++rank) wanted.add_(numbers_of_rank(task, rank));
  for (int rank = 0; rank < task.ranks; ++rank) {
    const Tensor& found = outcome.results[rank]["data"];
    const std::string problem = difference(found, wanted, task.option == kNoisy ? 1e-4 : 0);
    if (problem.empty()) continue;
    if (task.option == kMarked) explain_marks(task, rank, found.to_vector(), wanted[0].item());
    fail(text("On rank ", rank, ", ", problem, "."),
         "every rank is counted once, but a piece lands in the wrong place. Sender and receiver "
         "must mean the same part of the tensor.");
  }
}

void require_same_bits(const Outcome& outcome) {
  for (size_t rank = 1; rank < outcome.results.size(); ++rank) {
    const auto problem = difference(outcome.results[rank]["data"], outcome.results[0]["data"], 0);
    if (problem.empty()) continue;
    fail(text("Rank ", rank, " rounds differently from rank 0: ", problem, "."),
         "several ranks add up the same numbers, in different orders. Finish each sum on one "
         "rank, and copy it to the others.");
  }
}

void judge_ring(const Case& task, const Outcome& outcome) {
  require_sum(task, outcome);
  for (const Delivery& delivery : outcome.replay.deliveries) {
    if (delivery.to == (delivery.from + 1) % task.ranks) continue;
    fail(text("Rank ", delivery.from, " sends to rank ", delivery.to, "."),
         "this is not the ring, in which a rank sends only to (rank + 1) % size.");
  }
  const int hops = 2 * (task.ranks - 1);
  const int64_t longest_chunk = (task.size + task.ranks - 1) / task.ranks;
  for (int rank = 0; rank < task.ranks; ++rank) {
    require_bytes(outcome, rank, hops * longest_chunk * 4,
                  "whole tensors go round, or one chunk takes all of the remainder. Send one "
                  "chunk in a hop, and let chunks differ in length by at most 1.");
  }
  require_hops(outcome, hops,
               "a send and then a recv are two hops, and an exchange is one. Each lap needs "
               "size - 1 of them.");
  require_same_bits(outcome);
}

void judge_halving_doubling(const Case& task, const Outcome& outcome) {
  require_sum(task, outcome);
  const auto core = std::bit_floor(static_cast<unsigned>(task.ranks));
  const int levels = std::countr_zero(core), extra = task.ranks > static_cast<int>(core) ? 1 : 0;
  // Each halving may round up by one number, on the way out and on the way back.
  const int64_t numbers = 2 * (task.size - task.size / core + levels) + extra * task.size;
  for (int rank = 0; rank < task.ranks; ++rank) {
    require_bytes(outcome, rank, numbers * 4,
                  "partners swap the whole tensor in each hop. Send only the half that the "
                  "partner keeps, and go on with the other half.");
  }
  require_hops(outcome, 2 * (levels + extra),
               "a send and then a recv are two hops, and an exchange is one. And each extra rank "
               "needs a partner of its own.");
  require_same_bits(outcome);
}

Check all_reduce_check(Check check, void (*all_reduce)(Ranks&, const Tensor&)) {
  check.describe = [](const Case& task) {
    return text("With ", counted(task.ranks, "rank"), " and ", counted(task.size, "number"));
  };
  check.on_rank = [all_reduce](Ranks& ranks, const Case& task) -> NamedTensors {
    const Tensor data = numbers_of_rank(task, ranks.rank());
    if (task.option == kTraceable) {
      ranks.journal().watch(data);
      ranks.journal().write({.kind = Entry::mark, .number = ranks.process_id()});
    }
    all_reduce(ranks, data);
    return {{"data", data}};
  };
  check.cause_of_errors =
      "two pieces of different lengths are added or copied. The length need not divide evenly, "
      "and a piece may be empty.";
  return check;
}

}  // namespace

Check ring_check() {
  return all_reduce_check({.name = "ring",
                           .title = "The ring",
                           .cases = {{1, 5},
                                     {2, 8},
                                     {3, 12},
                                     {4, 16, kNoisy},
                                     {3, 10},
                                     {5, 3},
                                     {4, 0},
                                     {7, 1000},
                                     {8, 300'007, kNoisy}},
                           .judge = judge_ring},
                          ring_all_reduce);
}

Check halving_doubling_check() {
  return all_reduce_check({.name = "halving_doubling",
                           .title = "Halving and doubling",
                           .cases = {{1, 5},
                                     {2, 8},
                                     {4, 64},
                                     {4, 64, kNoisy},
                                     {4, 11},
                                     {8, 3},
                                     {3, 12},
                                     {6, 25},
                                     {5, 0},
                                     {7, 1001, kNoisy},
                                     {11, 300'007, kNoisy}},
                           .judge = judge_halving_doubling},
                          halving_doubling_all_reduce);
}

}  // namespace course
