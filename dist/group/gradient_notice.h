#pragma once

#include "lockstep/dist/types.h"
#include "lockstep/tensor/tensor.h"

namespace lockstep::dist::detail {

// For each tensor of a plain collective. Says, once for each `op`, that no gradient flows back.
void note_operand(const char* op, const Tensor& tensor, const GroupInfo& info);

}  // namespace lockstep::dist::detail
