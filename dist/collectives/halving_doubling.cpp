// Recursive halving, then doubling. Ranks pair up; each gives its partner one half of the data and
// sums the other. With a new partner it does the same to the half that it kept, and so on, until
// after log2 W rounds it holds one finished W-th. Then the rounds run backwards, and partners copy
// each other's finished halves. A rank sends as little as in the ring, yet waits for only 2 log2 W
// messages in turn. Each element is summed in one place, so all ranks get the same bits.
//
// That needs a power of two. Each rank beyond the largest one hands its data to a partner below it
// at the start, and is handed the result at the end.
#include <bit>

#include "lockstep/dist/collectives/algorithms.h"

namespace lockstep::dist::detail {
namespace {

void halve_then_double(Plan& plan, Slice data, int distance) {
  if (distance == 0) return;
  const int partner = plan.rank ^ distance;
  const Slice kept = data.part(plan.rank < partner ? 0 : 1, 2);
  const Slice given = data.part(plan.rank < partner ? 1 : 0, 2);

  plan.send(partner, given);
  plan.receive_combine(partner, kept, kept);
  plan.next_round();

  halve_then_double(plan, kept, distance / 2);

  plan.send(partner, kept);
  plan.receive(partner, given);
  plan.next_round();
}

}  // namespace

void halving_doubling_all_reduce(Plan& plan, Slice data) {
  const auto core = static_cast<int>(std::bit_floor(static_cast<unsigned>(plan.world_size)));
  if (plan.rank >= core) {
    plan.send(plan.rank - core, data);
    plan.start_round(1 + 2 * std::countr_zero(static_cast<unsigned>(core)), 0);
    plan.receive(plan.rank - core, data);
    return;
  }
  const int extra = plan.rank + core;
  if (extra < plan.world_size) plan.receive_combine(extra, data, data);
  if (core < plan.world_size) plan.next_round();
  halve_then_double(plan, data, core / 2);
  if (extra < plan.world_size) plan.send(extra, data);
}

}  // namespace lockstep::dist::detail
