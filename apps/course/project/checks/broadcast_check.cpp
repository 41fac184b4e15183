// 4. `size` is the length, and `option` the root.

#include "checks/check.h"

namespace course {
namespace {

void judge_broadcast(const Case& task, const Outcome& outcome) {
  require_own_messages(outcome);
  const Tensor wanted = noise({task.size}, task.option);
  for (int rank = 0; rank < task.ranks; ++rank) {
    const Tensor& found = outcome.results[rank]["data"];
    const std::string problem = difference(found, wanted, 0);
    if (problem.empty()) continue;
    for (int source = 0; source < task.ranks; ++source) {
      if (!agree(found, noise({task.size}, source), 0)) continue;
      if (source == rank && (rank != 0 || task.option == 0)) {
        fail(text("Rank ", rank, " still has its own numbers."),
             "the rounds stop too soon, or it receives into another tensor than `data`.");
      }
      fail(text("Rank ", rank, " ends with the numbers of rank ", source, ", not the root's."),
           source == 0 && task.option != 0
               ? "the code takes rank 0 for the root. Count places from the root, as in "
                 "(rank - root + size) % size, and turn a place back into a rank to name a peer."
               : "a rank passes the data on before it has received it.");
    }
    fail(text("On rank ", rank, ", ", problem, "."), "only a part is sent, or something is added.");
  }
  require_hops(outcome, static_cast<int>(std::bit_width(static_cast<unsigned>(task.ranks - 1))),
               "the root sends to every rank itself, or the data goes down a chain. In each hop, "
               "every rank that has the data should pass it to one that has not.");
  int64_t bytes = 0;
  for (int rank = 0; rank < task.ranks; ++rank) bytes += outcome.bytes_sent(rank);
  if (const int64_t enough = (task.ranks - 1) * task.size * 4; bytes > enough) {
    fail(text("The ranks send ", bytes, " bytes in all, where ", enough, " will do."),
         "a rank receives the data more than once.");
  }
}

NamedTensors try_broadcast(Ranks& ranks, const Case& task) {
  ranks.cause_of_high_peer =
      "the last hop may have fewer receivers than senders. Send only if the peer's place is below "
      "size.";
  if (task.option != 0) {
    const std::string to_rank = "Turn the place back into a rank: (place + root) % size.";
    ranks.cause_of_high_peer = "a missing % size. " + to_rank;
    ranks.cause_of_own_peer = "a place is used as a rank. " + to_rank;
  }
  const Tensor data = noise({task.size}, ranks.rank());
  tree_broadcast(ranks, data, static_cast<int>(task.option));
  return {{"data", data}};
}

}  // namespace

Check broadcast_check() {
  return {.name = "broadcast",
          .title = "Broadcast",
          .cases = {{1, 5, 0},
                    {2, 5, 0},
                    {4, 5, 0},
                    {3, 5, 0},
                    {2, 5, 1},
                    {5, 1, 3},
                    {3, 0, 2},
                    {8, 100'003, 5},
                    {11, 7, 10}},
          .describe =
              [](const Case& task) {
                return text("With ", counted(task.ranks, "rank"), ", ",
                            counted(task.size, "number"), " and root ", task.option);
              },
          .on_rank = try_broadcast,
          .judge = judge_broadcast,
          .cause_of_errors = "`data` has one dimension, and may be empty."};
}

}  // namespace course
