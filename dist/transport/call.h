#pragma once

#include <string>
#include <vector>

#include "lockstep/dist/types.h"

namespace lockstep::dist::detail {

enum class Op : uint8_t {
  none,
  all_reduce,
  broadcast,
  reduce,
  all_gather,
  reduce_scatter,
  barrier,
  exchange,  // Also send and recv.
};

// What the ranks of one collective must agree on. It heads every frame, so it has no padding.
struct Signature {
  int64_t sequence = 0;  // Collectives count from 1. An exchange involves only some ranks: 0.
  int64_t count = 0;     // Elements; for all_gather and reduce_scatter, those of one rank's part.
  int32_t root = 0;
  Op op = Op::none;
  DType dtype = DType::f32;
  ReduceOp reduction = ReduceOp::sum;
  Device device = Device::cpu;

  bool operator==(const Signature&) const = default;
};

// A checked request. All its tensors are contiguous, and on the signature's device.
struct Call {
  Signature signature;
  CallSite site;
  // One and the same for all_reduce, broadcast and reduce. In all_gather and reduce_scatter the
  // part may be this rank's slice of the whole. Undefined for barrier and exchange.
  Tensor input, output;
  // An exchange's messages, each with its own dtype. None is addressed to this rank itself.
  std::vector<Message> sends, receives;
};

const char* to_string(Op op);
// "all_reduce f32[669706]", "reduce(max) i32[3] to rank 1"
std::string describe(const Signature& signature);
// "train.cpp:61"
std::string describe(CallSite site);

}  // namespace lockstep::dist::detail
