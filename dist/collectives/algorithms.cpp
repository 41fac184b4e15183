#include "lockstep/dist/collectives/algorithms.h"

namespace lockstep::dist::detail {
namespace {

void plan_all_reduce(Plan& plan, Slice data, Algorithm algorithm) {
  plan.method = to_string(algorithm);
  switch (algorithm) {
    case Algorithm::automatic:
      return plan_all_reduce(plan, data, choose_algorithm(data.bytes(), plan.world_size));
    case Algorithm::ring:
      return ring_all_reduce(plan, data);
    case Algorithm::halving_doubling:
      return halving_doubling_all_reduce(plan, data);
    case Algorithm::direct:
      return direct_all_reduce(plan, data);
    case Algorithm::bcube:
      return bcube_all_reduce(plan, data);
  }
}

void plan_exchange(Plan& plan, const Call& call, bool with_data) {
  const auto slice_of = [&](const Message& message) {
    Slice slice = Slice::of(message.tensor);
    if (!with_data) slice.data = nullptr;
    return slice;
  };
  plan.method = "direct";
  for (const Message& message : call.sends) plan.send(message.peer, slice_of(message));
  for (const Message& message : call.receives) plan.receive(message.peer, slice_of(message));
}

void plan_collective(Plan& plan, const Signature& signature, Slice input, Slice output,
                     Algorithm algorithm) {
  plan.method = signature.op == Op::broadcast || signature.op == Op::reduce ? "tree" : "ring";
  if (signature.op == Op::all_reduce) plan_all_reduce(plan, output, algorithm);
  if (signature.op == Op::broadcast) tree_broadcast(plan, output, signature.root);
  if (signature.op == Op::reduce) tree_reduce(plan, output, signature.root);
  if (signature.op == Op::all_gather) ring_all_gather(plan, output, input);
  if (signature.op == Op::reduce_scatter) ring_reduce_scatter(plan, output, input);

  const bool has_result = signature.op != Op::reduce || signature.root == plan.rank;
  if (signature.reduction == ReduceOp::mean && has_result) {
    plan.next_round();
    plan.divide(output);
  }
}

}  // namespace

Algorithm choose_algorithm(size_t bytes, int world_size) {
  // Two ranks send the same either way: the ring waits twice, but each rank adds only half.
  if (world_size == 2) return bytes <= 128 << 10 ? Algorithm::direct : Algorithm::ring;
  if (world_size <= 8 && bytes * (world_size - 1) <= 32 << 10) return Algorithm::direct;
  // The ring wins once its chunks are long enough to hide the wait for each of its many hops.
  return bytes / world_size < 64 << 10 ? Algorithm::halving_doubling : Algorithm::ring;
}

void plan_call(Plan& plan, const Call& call, Algorithm algorithm) {
  if (call.signature.op == Op::exchange) return plan_exchange(plan, call, /*with_data=*/true);
  if (call.signature.op == Op::barrier) return plan_signature_check(plan, call);
  const Slice input = Slice::of(call.input), output = Slice::of(call.output);
  if (plan.world_size == 1) return plan.copy(output, input);
  plan_collective(plan, call.signature, input, output, algorithm);
}

void plan_signature_check(Plan& plan, const Call& call) {
  if (call.signature.op == Op::exchange) return plan_exchange(plan, call, /*with_data=*/false);
  plan.method = "dissemination";
  dissemination_barrier(plan);
}

}  // namespace lockstep::dist::detail
