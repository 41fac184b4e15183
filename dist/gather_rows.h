#pragma once

#include "lockstep/dist/process_group.h"

namespace lockstep::dist {

// All ranks' rows of `x`, in the order of the ranks, for a loss that couples the rows of a batch.
// Ranks may have different numbers of rows, or none. Unlike a plain collective it carries
// gradients: each rank's rows get theirs from every rank's loss, by that loss's weight.
//
//   const Tensor keys = dist::all_gather_rows(encode(batch["b"]), group);
//   const Tensor scores = matmul(encode(batch["a"]), keys.transpose(0, 1));
//   return dist::Loss{cross_entropy(scores, arange(batch.rows) + batch.first_row), batch.rows};
//
// It is collective, and so is its backward pass. Under Trainer, set `couples_rows`. Call it under
// NoGrad if no backward pass follows.
Tensor all_gather_rows(const Tensor& x, const ProcessGroup& group,
                       CallSite site = CallSite::here());

}  // namespace lockstep::dist
