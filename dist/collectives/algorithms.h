#pragma once

#include "lockstep/dist/collectives/plan.h"

// Each writes this rank's steps, for a world of at least two. In each, no rank can finish before
// every rank's signature has been checked by someone, even if there are no elements to move.
namespace lockstep::dist::detail {

void ring_all_reduce(Plan& plan, Slice data);
void ring_all_gather(Plan& plan, Slice whole, Slice part);
void ring_reduce_scatter(Plan& plan, Slice part, Slice whole);

void halving_doubling_all_reduce(Plan& plan, Slice data);
void bcube_all_reduce(Plan& plan, Slice data);
void direct_all_reduce(Plan& plan, Slice data);

void dissemination_barrier(Plan& plan);
void tree_broadcast(Plan& plan, Slice data, int root);
void tree_reduce(Plan& plan, Slice data, int root);

// What `auto` stands for. It depends on nothing that could differ between ranks.
Algorithm choose_algorithm(size_t bytes, int world_size);

// The steps of any call, in a world of any size.
void plan_call(Plan& plan, const Call& call, Algorithm algorithm);
// Steps that only compare signatures, for a call whose data a back end moves.
void plan_signature_check(Plan& plan, const Call& call);

}  // namespace lockstep::dist::detail
