// bcube: halving and doubling in groups of any size. The world size is split into its prime
// factors, and the ranks stand in a grid with one side for each: 12 ranks are 2 x 2 x 3. The ranks
// along the first side form a group. Each takes one piece of the data, and sums the group's copies
// of it. Along the next side it does the same to the piece that it kept, and so on, until it holds
// one finished W-th. Then the sides are taken backwards, and each group shares its finished pieces.
//
// A rank sends as little as in the ring, and waits twice for each factor. Unlike halving and
// doubling it leaves no rank over, but a large prime is one group, in which all talk to all. Each
// element is summed in one place and in one order, so all ranks get the same bits.
#include <bit>

#include "lockstep/dist/collectives/algorithms.h"

namespace lockstep::dist::detail {
namespace {

// The ranks that differ from this one only in their place along one side of the grid.
struct GridLine {
  int rank, size, stride;

  // Both count round the line from this rank.
  int place(int distance) const { return (rank / stride + size + distance) % size; }
  int peer(int distance) const { return rank + (place(distance) - place(0)) * stride; }
};

int smallest_factor(int number) {
  int factor = 2;
  while (number % factor != 0) ++factor;
  return factor;
}

// Copies arrive in any order, so with several they wait in `inboxes` and are added in a fixed one.
void sum_own_piece(Plan& plan, Slice data, GridLine line, Slice inboxes, int round) {
  const Slice kept = data.part(line.place(0), line.size);
  const auto inbox = [&](int distance) {
    Slice room = inboxes.range((distance - 1) * kept.count, distance * kept.count);
    room.first = kept.first;
    return room;
  };
  plan.start_round(round, 0);
  for (int distance = 1; distance < line.size; ++distance) {
    plan.send(line.peer(distance), data.part(line.place(distance), line.size));
    if (line.size == 2) return plan.receive_combine(line.peer(1), kept, kept);
    plan.receive(line.peer(-distance), inbox(distance));
  }
  plan.start_round(round, 0);
  for (int distance = 1; distance < line.size; ++distance)
    plan.combine(kept, kept, inbox(distance));
}

void share_pieces(Plan& plan, Slice data, GridLine line) {
  plan.next_round();
  for (int distance = 1; distance < line.size; ++distance) {
    plan.send(line.peer(distance), data.part(line.place(0), line.size));
    plan.receive(line.peer(-distance), data.part(line.place(-distance), line.size));
  }
}

void reduce_along_sides(Plan& plan, Slice data, Slice inboxes, int stride, int round) {
  if (stride == plan.world_size) return;
  const GridLine line{plan.rank, smallest_factor(plan.world_size / stride), stride};
  sum_own_piece(plan, data, line, inboxes, round);
  reduce_along_sides(plan, data.part(line.place(0), line.size), inboxes, stride * line.size,
                     round + 1);
  share_pieces(plan, data, line);
}

}  // namespace

void bcube_all_reduce(Plan& plan, Slice data) {
  // Pairs come first and need no inboxes. Later groups' fit in what the pairs leave, rounded up.
  const int in_pairs = 1 << std::countr_zero(static_cast<unsigned>(plan.world_size));
  const Slice inboxes = in_pairs == plan.world_size
                            ? Slice()
                            : plan.scratch(data.count / in_pairs + plan.world_size, data.dtype);
  reduce_along_sides(plan, data, inboxes, /*stride=*/1, /*round=*/0);
}

}  // namespace lockstep::dist::detail
