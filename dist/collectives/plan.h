#pragma once

#include <vector>

#include "lockstep/dist/transport/call.h"

// An algorithm moves nothing itself: it writes down this rank's steps, and the executor runs them
// without ever blocking. That is how one piece of code serves every transport, blocking calls, a
// progress thread, and progress between backward ops.
namespace lockstep::dist::detail {

// Consecutive elements in host memory.
struct Slice {
  static Slice of(const Tensor& tensor) {
    return {static_cast<std::byte*>(tensor.raw_data()), 0, tensor.numel(), tensor.dtype()};
  }
  Slice range(int64_t begin, int64_t end) const {
    return {data + begin * size_of(dtype), first + begin, end - begin, dtype};
  }
  // One of `parts` pieces, whose lengths differ by one at most.
  Slice part(int64_t index, int64_t parts) const {
    const auto start = [&](int64_t i) { return i * (count / parts) + std::min(i, count % parts); };
    return range(start(index), start(index + 1));
  }
  // How many parts it takes for none to be much longer than `limit` bytes. At least one.
  int64_t parts_of_at_most(size_t limit) const {
    return std::max<int64_t>(1, static_cast<int64_t>((bytes() + limit - 1) / limit));
  }
  size_t bytes() const { return static_cast<size_t>(count) * size_of(dtype); }

  std::byte* data = nullptr;
  int64_t first = 0;  // Its place in the tensor, for traces.
  int64_t count = 0;
  DType dtype = DType::f32;
};

struct Step {
  enum class Kind : uint8_t {
    send,             // slice -> peer
    receive,          // slice = from peer
    receive_combine,  // slice = own + from peer, the lower rank's on the left
    copy,             // slice = own
    combine,          // slice = own + other
    divide,           // slice /= world size
  };
  Kind kind;
  int peer = -1;
  Slice slice;
  const std::byte *own = nullptr, *other = nullptr;
  int round = 0;
  int after = 0;             // It starts once this many of the plan's first steps are complete.
  bool trails_send = false;  // It overwrites only what the step before it has already sent.

  // The executor's notes.
  bool complete = false;
  size_t moved = 0;  // Bytes, counting the frame's header.
  int64_t begin_ns = 0;
};

// Steps of one round are in flight together. Only those with the same peer and direction keep their
// order, and a copy, combine or divide runs at once. So a step that touches what an earlier
// transfer writes, or writes what one sends, belongs in a later round.
class Plan {
 public:
  Plan(int rank, int world_size) : rank(rank), world_size(world_size) { steps.reserve(6); }

  void send(int peer, Slice slice) { add({Step::Kind::send, peer, slice}); }
  void receive(int peer, Slice slice) { add({Step::Kind::receive, peer, slice}); }
  void receive_combine(int peer, Slice result, Slice own) {
    add({Step::Kind::receive_combine, peer, result, own.data});
  }
  // Sends the slice and combines the peer's into it. Both ranks end with the same bits.
  void swap_combine(int peer, Slice slice) {
    send(peer, slice);
    receive_combine(peer, slice, slice);
    steps.back().trails_send = true;
  }
  void copy(Slice result, Slice own) {
    if (result.data != own.data) add({Step::Kind::copy, -1, result, own.data});
  }
  void combine(Slice result, Slice left, Slice right) {
    add({Step::Kind::combine, -1, result, left.data, right.data});
  }
  void divide(Slice slice) { add({Step::Kind::divide, -1, slice}); }

  // The steps that follow wait for all before them, except the last `still_in_flight`.
  void next_round(int still_in_flight = 0) { start_round(round_ + 1, still_in_flight); }
  void start_round(int round, int still_in_flight) {
    round_ = round;
    after_ = std::max(after_, static_cast<int>(steps.size()) - still_in_flight);
  }

  // Working memory that lives as long as the plan. Once per plan.
  Slice scratch(int64_t count, DType dtype) { return Slice::of(scratch_ = empty({count}, dtype)); }

  // The rank that lies `distance` further round the circle of all ranks.
  int neighbour(int distance) const {
    return ((rank + distance) % world_size + world_size) % world_size;
  }

  const int rank, world_size;
  const char* method = "";  // For traces.
  std::vector<Step> steps;
  int completed = 0;  // The executor's note: all steps before this one are complete.

 private:
  void add(Step step) {
    step.round = round_;
    step.after = after_;
    steps.push_back(step);
  }

  int round_ = 0, after_ = 0;
  Tensor scratch_;
};

}  // namespace lockstep::dist::detail
