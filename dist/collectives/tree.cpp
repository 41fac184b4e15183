// Collectives that take log2 W rounds.
//
// In the dissemination barrier, round k sends an empty frame to the rank 2^k ahead and awaits one
// from the rank 2^k behind. After the last round every rank has heard from all, at some remove.
//
// Broadcast and reduce run down and up a binomial tree. Counting from the root, a rank's parent is
// its number without the lowest set bit. Long data goes in segments, so all levels work at once.
// Both begin with the barrier: else a rank that only sends would never learn that others disagree.
#include "lockstep/dist/collectives/algorithms.h"

namespace lockstep::dist::detail {
namespace {

constexpr size_t kTreeSegmentBytes = 512 << 10;

struct TreePlace {
  int parent = -1;
  std::vector<int> children;  // The smallest subtree first.
};

TreePlace place_in_tree(const Plan& plan, int root) {
  const int number = plan.neighbour(-root);
  TreePlace place;
  for (int bit = 1; bit < plan.world_size && place.parent < 0; bit *= 2) {
    if ((number & bit) != 0) {
      place.parent = plan.neighbour(-bit);
    } else if (number + bit < plan.world_size) {
      place.children.push_back(plan.neighbour(bit));
    }
  }
  return place;
}

}  // namespace

void dissemination_barrier(Plan& plan) {
  for (int distance = 1; distance < plan.world_size; distance *= 2) {
    plan.send(plan.neighbour(distance), {});
    plan.receive(plan.neighbour(-distance), {});
    plan.next_round();
  }
}

void tree_broadcast(Plan& plan, Slice data, int root) {
  dissemination_barrier(plan);
  const auto [parent, children] = place_in_tree(plan, root);
  const int64_t segments = data.parts_of_at_most(kTreeSegmentBytes);
  for (int64_t i = 0; i < segments; ++i) {
    const Slice segment = data.part(i, segments);
    if (parent >= 0) plan.receive(parent, segment);
    plan.next_round();
    for (auto child = children.rbegin(); child != children.rend(); ++child) {
      plan.send(*child, segment);
    }
  }
}

void tree_reduce(Plan& plan, Slice data, int root) {
  dissemination_barrier(plan);
  const auto [parent, children] = place_in_tree(plan, root);
  const int64_t segments = data.parts_of_at_most(kTreeSegmentBytes);
  const bool relays = parent >= 0 && !children.empty();
  const Slice spare = plan.scratch(relays ? data.part(0, segments).count : 0, data.dtype);
  for (int64_t i = 0; i < segments; ++i) {
    Slice so_far = data.part(i, segments);
    Slice sum = relays ? spare.range(0, so_far.count) : so_far;
    sum.first = so_far.first;
    for (int child : children) {
      plan.receive_combine(child, sum, so_far);
      plan.next_round();
      so_far = sum;
    }
    if (parent >= 0) plan.send(parent, so_far);
    plan.next_round();
  }
}

}  // namespace lockstep::dist::detail
