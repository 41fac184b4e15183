#include "lockstep/dist/collectives/executor.h"

#include <cstring>

#include "lockstep/dist/collectives/combine.h"
#include "lockstep/kernels/detail/activity.h"

namespace lockstep::dist::detail {
namespace {

constexpr size_t kHeaderBytes = sizeof(FrameHeader);
// The most that a step writes in one pass, so that receiving and summing keep pace with sending.
constexpr size_t kMostBytesPerWrite = 256 << 10;
// Up to here a copy out of the link's buffer is cheaper than a second system call.
constexpr size_t kMostBytesWithHeader = 16 << 10;

FrameHeader header_for(const Step& step, const Signature& signature) {
  FrameHeader header{signature, step.slice.data != nullptr ? step.slice.bytes() : 0};
  if (signature.op == Op::exchange) {
    header.signature = {.count = step.slice.count,
                        .op = Op::exchange,
                        .dtype = step.slice.dtype,
                        .device = signature.device};
  }
  return header;
}

size_t payload_moved(const Step& step) { return std::max(step.moved, kHeaderBytes) - kHeaderBytes; }

void send_piece(Link& link, Step& step, const FrameHeader& header) {
  const ByteSpan head = std::as_bytes(std::span(&header, 1));
  const ByteSpan rest =
      ByteSpan(step.slice.data, header.payload_bytes).subspan(payload_moved(step));
  step.moved += link.write(head.subspan(std::min(step.moved, kHeaderBytes)),
                           rest.first(std::min(rest.size(), kMostBytesPerWrite)));
}

void receive_header(Link& link, Step& step, const FrameHeader& expected) {
  const bool with_payload =
      step.kind == Step::Kind::receive_combine || expected.payload_bytes <= kMostBytesWithHeader;
  const ByteSpan arrived =
      link.peek(kHeaderBytes, kHeaderBytes + (with_payload ? expected.payload_bytes : 0));
  if (arrived.empty()) return;
  FrameHeader found;
  std::memcpy(&found, arrived.data(), kHeaderBytes);
  if (found != expected) throw FrameMismatch{step.peer, expected.signature, found.signature};
  link.consume(kHeaderBytes);
  step.moved = kHeaderBytes;
}

// Takes no more than `allowed` bytes.
void receive_piece(Link& link, Step& step, size_t allowed, ReduceOp op, int rank) {
  const size_t offset = payload_moved(step);
  std::byte* result = step.slice.data + offset;
  if (step.kind == Step::Kind::receive) {
    step.moved += link.read({result, allowed});
    return;
  }
  const size_t element = size_of(step.slice.dtype);
  const ByteSpan arrived = link.peek(element, allowed);
  const size_t count = std::min(arrived.size(), allowed) / element;
  if (count == 0) return;
  const std::byte *left = step.own + offset, *right = arrived.data();
  if (step.peer < rank) std::swap(left, right);
  combine(op, step.slice.dtype, count, result, left, right);
  link.consume(count * element);
  step.moved += count * element;
}

void run_local_step(Step& step, const Signature& signature, int world_size) {
  const Slice& slice = step.slice;
  const auto count = static_cast<size_t>(slice.count);
  if (step.kind == Step::Kind::copy) std::copy_n(step.own, slice.bytes(), slice.data);
  if (step.kind == Step::Kind::combine) {
    const activity::Span span({.kind = activity::Event::Kind::combine,
                               .name = "add",
                               .sequence = signature.sequence,
                               .index = step.round,
                               .offset = slice.first * static_cast<int64_t>(size_of(slice.dtype)),
                               .bytes = static_cast<int64_t>(slice.bytes()),
                               .additions = slice.count});
    combine(signature.reduction, slice.dtype, count, slice.data, step.own, step.other);
  }
  if (step.kind == Step::Kind::divide) divide(slice.dtype, count, slice.data, world_size);
  step.complete = true;
}

void trace_transfer(activity::Tracer& tracer, const Plan& plan, const Step& step,
                    const Signature& signature, const FrameHeader& header) {
  using Kind = activity::Event::Kind;
  tracer.record({.kind = step.kind == Step::Kind::send ? Kind::send : Kind::receive,
                 .name = to_string(signature.op),
                 .detail = plan.method,
                 .sequence = signature.sequence,
                 .index = step.round,
                 .peer = step.peer,
                 .offset = step.slice.first * static_cast<int64_t>(size_of(step.slice.dtype)),
                 .bytes = static_cast<int64_t>(header.payload_bytes),
                 .additions = step.kind == Step::Kind::receive_combine ? step.slice.count : 0,
                 .begin_ns = step.begin_ns,
                 .end_ns = activity::now_ns()});
}

}  // namespace

bool Executor::advance(Plan& plan, const Signature& signature) {
  bool moved = false;
  for (int i = plan.completed; i < std::ssize(plan.steps); ++i) {
    Step& step = plan.steps[i];
    if (step.after > plan.completed) break;
    if (!step.complete && step.peer < 0) {
      run_local_step(step, signature, plan.world_size);
      moved = true;
    } else if (!step.complete) {
      moved |= transfer(plan, step, signature);
    }
    if (step.complete && i == plan.completed) ++plan.completed;
  }
  return moved;
}

bool Executor::transfer(Plan& plan, Step& step, const Signature& signature) {
  const Ready direction = step.kind == Step::Kind::send ? Ready::to_write : Ready::to_read;
  uint64_t& taken = taken_in_pass_[2 * step.peer + static_cast<int>(direction)];
  if (taken == pass_) return false;

  activity::Tracer* tracer = activity::tracer.load(std::memory_order_acquire);
  if (tracer != nullptr && step.begin_ns == 0) step.begin_ns = activity::now_ns();
  const FrameHeader header = header_for(step, signature);
  const size_t before = step.moved;
  bool held_by_own_send = false;
  Link* link = find_link_(step.peer);
  if (link != nullptr && direction == Ready::to_write) {
    send_piece(*link, step, header);
  } else if (link != nullptr) {
    if (step.moved == 0) receive_header(*link, step, header);
    const size_t limit = step.trails_send ? payload_moved((&step)[-1]) : header.payload_bytes;
    const size_t allowed = limit - payload_moved(step);
    held_by_own_send = step.trails_send && step.moved > 0 && allowed < size_of(step.slice.dtype);
    if (step.moved > 0 && allowed > 0 && !held_by_own_send) {
      receive_piece(*link, step, allowed, signature.reduction, plan.rank);
    }
  }

  step.complete = step.moved == kHeaderBytes + header.payload_bytes;
  if (!step.complete) taken = pass_;
  if (step.moved == before && !held_by_own_send) waits_.push_back({step.peer, direction, link});
  if (step.complete && tracer != nullptr && step.begin_ns != 0) {
    trace_transfer(*tracer, plan, step, signature, header);
  }
  return step.moved != before;
}

}  // namespace lockstep::dist::detail
