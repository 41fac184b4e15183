// Lesson 3: an all-reduce needs only send and recv, and no main process.
// See docs/lessons/3-ring.md.

#include <fmt/ranges.h>

#include "apps/lessons/lesson.h"

using namespace lockstep;

// `chunks` has a row for each rank. Returns how many numbers this rank sent.
static int64_t ring_all_reduce(const dist::ProcessGroup& group, const Tensor& chunks) {
  const int rank = group.rank(), size = group.world_size();
  const auto behind = [&](int distance) { return (rank + 2 * size - distance) % size; };
  const Tensor arrived = empty_like(chunks[0]);
  int64_t sent = 0;

  for (int hop = 0; hop < 2 * (size - 1); ++hop) {
    const Tensor outgoing = chunks[behind(hop)], incoming = chunks[behind(hop + 1)];
    // If all ranks sent first and received afterwards, all could wait for ever.
    const dist::Work sending = group.send_async(outgoing, behind(-1));
    group.recv(arrived, behind(1));
    sending.wait();
    sent += outgoing.numel();

    if (hop < size - 1) {
      incoming.add_(arrived);  // The first lap sums each chunk.
    } else {
      incoming.copy_(arrived);  // The second hands the sums round.
    }
    const std::vector<float> firsts = chunks.select(1, 0).to_vector();
    if (rank == 0) fmt::print("rank 0 after hop {}: {}\n", hop + 1, fmt::join(firsts, " "));
  }
  return sent;
}

static void compare(const dist::ProcessGroup& group) {
  constexpr int64_t kChunk = 1000;
  const int size = group.world_size();
  // Each rank has a power of two of its own, so a sum shows who is in it.
  const Tensor ours = full({size, kChunk}, 1 << group.rank() % 12), theirs = ours.clone();

  const int64_t sent = ring_all_reduce(group, ours);
  group.all_reduce(theirs);
  lesson::claim(lesson::largest_difference(ours, theirs) == 0, "the ring equals all_reduce");
  lesson::claim(sent < 2 * ours.numel(), "a rank sends less than twice the tensor");
  lesson::print_in_order(
      group, fmt::format("rank {} has {} everywhere, and sent {} numbers to sum {}", group.rank(),
                         ours[0][0].item(), sent, ours.numel()));
}

int main(int argc, char** argv) {
  return lesson::run_on_ranks(argc, argv, 4, "A ring all-reduce by hand", compare);
}
