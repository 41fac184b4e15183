// Direct exchange. Every rank sends all its data to every other, and sums what it gets in the order
// of the ranks, so all get the same bits. It waits for just one message time, the least possible,
// but sends W - 1 times the data: right for short data, and for two ranks, where that is no more
// than the ring sends.
#include "lockstep/dist/collectives/algorithms.h"

namespace lockstep::dist::detail {
namespace {

// Bounds the memory for the other ranks' copies.
constexpr size_t kDirectSegmentBytes = 64 << 10;

void exchange_and_sum(Plan& plan, Slice segment, Slice inboxes) {
  const auto inbox = [&](int rank) {
    Slice room = inboxes.part(rank, plan.world_size).range(0, segment.count);
    room.first = segment.first;
    return room;
  };
  for (int distance = 1; distance < plan.world_size; ++distance) {
    plan.send(plan.neighbour(distance), segment);
    plan.receive(plan.neighbour(-distance), inbox(plan.neighbour(-distance)));
  }
  plan.next_round();

  const auto data_of = [&](int rank) { return rank == plan.rank ? segment : inbox(rank); };
  const Slice running_sum = inbox(plan.rank);
  for (int rank = 1; rank < plan.world_size; ++rank) {
    plan.combine(rank == plan.world_size - 1 ? segment : running_sum,
                 rank == 1 ? data_of(0) : running_sum, data_of(rank));
  }
  plan.start_round(0, 0);
}

}  // namespace

void direct_all_reduce(Plan& plan, Slice data) {
  // With one peer there is no order to keep, so its data is summed as it arrives.
  if (plan.world_size == 2) return plan.swap_combine(1 - plan.rank, data);

  const int64_t segments = data.parts_of_at_most(kDirectSegmentBytes);
  const Slice inboxes = plan.scratch(data.part(0, segments).count * plan.world_size, data.dtype);
  for (int64_t i = 0; i < segments; ++i) exchange_and_sum(plan, data.part(i, segments), inboxes);
}

}  // namespace lockstep::dist::detail
