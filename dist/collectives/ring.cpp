// The ring. Each of W ranks sends only to the next and receives only from the one before. The data
// is cut into W chunks. In W - 1 hops of reduce-scatter each chunk travels once round the ring, and
// every rank adds its own share as it passes, so each rank ends with one finished chunk. In W - 1
// hops of all-gather the finished chunks travel round again, and are copied. A rank sends
// 2 (W - 1) / W of the data whatever W is, which no algorithm can beat, but waits for 2 (W - 1)
// messages in turn. Each element is summed in one place, so all ranks get the same bits.
//
// Long data is cut into segments, each a ring of its own, and two are in flight: while one's chunk
// is summed the other's is on the wire, and a chunk is still in the cache when it is passed on.
#include "lockstep/dist/collectives/algorithms.h"

namespace lockstep::dist::detail {
namespace {

constexpr size_t kRingChunkBytes = 256 << 10;

// A rank passes on the chunk that it received in the hop before.
void ring_hop(Plan& plan, Slice segment, int hop) {
  const int chunks = plan.world_size;
  const Slice outgoing = segment.part(plan.neighbour(-hop), chunks);
  const Slice incoming = segment.part(plan.neighbour(-hop - 1), chunks);
  plan.send(plan.neighbour(1), outgoing);
  if (hop < chunks - 1) {
    plan.receive_combine(plan.neighbour(-1), incoming, incoming);
  } else {
    plan.receive(plan.neighbour(-1), incoming);
  }
}

}  // namespace

void ring_all_reduce(Plan& plan, Slice data) {
  const int64_t needed = data.parts_of_at_most(kRingChunkBytes * plan.world_size);
  const int in_flight = needed > 1 ? 2 : 1;
  const int64_t segments = needed + needed % in_flight;
  for (int64_t first = 0; first < segments; first += in_flight) {
    for (int hop = 0; hop < 2 * (plan.world_size - 1); ++hop) {
      for (int64_t segment = first; segment < first + in_flight; ++segment) {
        plan.start_round(hop, /*still_in_flight=*/2 * (in_flight - 1));
        ring_hop(plan, data.part(segment, segments), hop);
      }
    }
  }
}

void ring_all_gather(Plan& plan, Slice whole, Slice part) {
  plan.copy(whole.part(plan.rank, plan.world_size), part);
  for (int hop = 0; hop < plan.world_size - 1; ++hop) {
    plan.start_round(hop, 0);
    plan.send(plan.neighbour(1), whole.part(plan.neighbour(-hop), plan.world_size));
    plan.receive(plan.neighbour(-1), whole.part(plan.neighbour(-hop - 1), plan.world_size));
  }
}

// The input must stay as it is, so partial sums alternate between two spare chunks.
void ring_reduce_scatter(Plan& plan, Slice part, Slice whole) {
  const int hops = plan.world_size - 1;
  const Slice spare = plan.scratch(hops > 1 ? 2 * part.count : 0, part.dtype);
  Slice outgoing = whole.part(plan.neighbour(-1), plan.world_size);
  for (int hop = 0; hop < hops; ++hop) {
    const Slice own = whole.part(plan.neighbour(-hop - 2), plan.world_size);
    Slice sum = hop == hops - 1 ? part : spare.part(hop % 2, 2);
    sum.first = own.first;
    plan.start_round(hop, 0);
    plan.send(plan.neighbour(1), outgoing);
    plan.receive_combine(plan.neighbour(-1), sum, own);
    outgoing = sum;
  }
}

}  // namespace lockstep::dist::detail
