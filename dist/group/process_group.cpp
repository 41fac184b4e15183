// Checks each request, turns it into a Call, and hands it to the queue.
#include "lockstep/dist/process_group.h"

#include "lockstep/dist/group/gradient_notice.h"
#include "lockstep/dist/group/group.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep::dist {
namespace {

using detail::Call;
using detail::Op;

void check_operand(const char* op, const Tensor& tensor, const GroupInfo& info) {
  LOCKSTEP_REQUIRE(tensor.is_contiguous(),
                   "{}: the tensor {} is a view with gaps (strides {}). Pass a contiguous one", op,
                   raw::describe(tensor), to_string(tensor.strides()));
  LOCKSTEP_REQUIRE(tensor.device() == Device::cpu || info.device == Device::cuda,
                   "{}: the tensor is on cuda, but the group's device is the CPU. Move the tensor, "
                   "or set up the group with device cuda",
                   op);
  detail::note_operand(op, tensor, info);
}

void check_rank(const char* op, const char* role, int rank, const GroupInfo& info) {
  LOCKSTEP_REQUIRE(rank >= 0 && rank < info.settings.world_size,
                   "{}: the {} is rank {}, but the ranks are 0 to {}", op, role, rank,
                   info.settings.world_size - 1);
}

Call in_place_call(const GroupInfo& info, Op op, const Tensor& tensor, ReduceOp reduction, int root,
                   CallSite site) {
  check_operand(to_string(op), tensor, info);
  check_rank(to_string(op), "root", root, info);
  const bool is_root = root == info.settings.rank;
  if (op == Op::all_reduce || is_root == (op == Op::reduce)) raw::mark_written(tensor);
  return {{0, tensor.numel(), root, op, tensor.dtype(), reduction, tensor.device()},
          site,
          tensor,
          tensor};
}

Call part_and_whole_call(const GroupInfo& info, Op op, const Tensor& part, const Tensor& whole,
                         ReduceOp reduction, CallSite site) {
  const char* name = to_string(op);
  check_operand(name, part, info);
  check_operand(name, whole, info);
  raw::require_same_device(name, part, whole);
  LOCKSTEP_REQUIRE(
      whole.dtype() == part.dtype() && whole.numel() == part.numel() * info.settings.world_size,
      "{}: the part is {}, so with {} ranks the whole must be {} elements of {}, but it is {}",
      name, raw::describe(part), info.settings.world_size, part.numel() * info.settings.world_size,
      to_string(part.dtype()), raw::describe(whole));
  const auto part_at = reinterpret_cast<uintptr_t>(part.raw_data());
  const auto whole_at = reinterpret_cast<uintptr_t>(whole.raw_data());
  LOCKSTEP_REQUIRE(part_at + part.nbytes() <= whole_at || part_at >= whole_at + whole.nbytes() ||
                       part_at == whole_at + info.settings.rank * part.nbytes(),
                   "{}: the part overlaps the whole, but is not rank {}'s own slice of it", name,
                   info.settings.rank);
  const bool gathers = op == Op::all_gather;
  raw::mark_written(gathers ? whole : part);
  return {{0, part.numel(), 0, op, part.dtype(), reduction, part.device()},
          site,
          gathers ? part : whole,
          gathers ? whole : part};
}

void deliver_to_self(const std::vector<Message>& sends, const std::vector<Message>& receives) {
  LOCKSTEP_REQUIRE(sends.size() == receives.size(),
                   "exchange: this rank sends {} messages to itself, but receives {}. Messages to "
                   "oneself must pair up within one exchange",
                   sends.size(), receives.size());
  for (size_t i = 0; i < sends.size(); ++i) {
    const Tensor &from = sends[i].tensor, &to = receives[i].tensor;
    LOCKSTEP_REQUIRE(from.dtype() == to.dtype() && from.numel() == to.numel(),
                     "exchange: this rank sends {} to itself, but expects {}", raw::describe(from),
                     raw::describe(to));
    if (from.raw_data() != to.raw_data()) raw::copy(to, raw::reshape(from, to.shape()));
  }
}

Call exchange_call(const GroupInfo& info, const char* name, const std::vector<Message>& sends,
                   const std::vector<Message>& receives, CallSite site) {
  Call call{{.op = Op::exchange}, site};
  const Tensor* first = nullptr;
  const auto sort = [&](const std::vector<Message>& messages, std::vector<Message>& for_others) {
    std::vector<Message> for_self;
    for (const Message& message : messages) {
      check_operand(name, message.tensor, info);
      check_rank(name, "peer", message.peer, info);
      if (first == nullptr) first = &message.tensor;
      raw::require_same_device(name, *first, message.tensor);
      (message.peer == info.settings.rank ? for_self : for_others).push_back(message);
    }
    return for_self;
  };
  const auto sends_to_self = sort(sends, call.sends);
  deliver_to_self(sends_to_self, sort(receives, call.receives));
  for (const Message& message : call.receives) raw::mark_written(message.tensor);

  if (!call.sends.empty() || !call.receives.empty()) {
    const auto& [peer, tensor] = call.sends.empty() ? call.receives[0] : call.sends[0];
    call.signature = {0, tensor.numel(), peer, Op::exchange, tensor.dtype(), {}, tensor.device()};
  }
  return call;
}

}  // namespace

void Work::wait() const {
  if (call_) group_->queue().wait(*call_);
}

bool Work::test() const { return !call_ || group_->queue().test(*call_); }

ProcessGroup init_process_group(const Options& options) {
  detail::reserve_standard_streams();
  return ProcessGroup(std::make_shared<detail::Group>(read_settings(options)));
}

detail::Group& detail::group_of(const ProcessGroup& handle) { return *handle.group_; }

const GroupInfo& ProcessGroup::info() const { return group_->info(); }

Work ProcessGroup::start(Call call) const {
  Work work;
  work.call_ = group_->queue().submit(std::move(call));
  work.group_ = group_;
  return work;
}

void ProcessGroup::all_reduce(const Tensor& tensor, ReduceOp op, CallSite site) const {
  group_->queue().run(in_place_call(info(), Op::all_reduce, tensor, op, 0, site));
}

Work ProcessGroup::all_reduce_async(const Tensor& tensor, ReduceOp op, CallSite site) const {
  return start(in_place_call(info(), Op::all_reduce, tensor, op, 0, site));
}

void ProcessGroup::broadcast(const Tensor& tensor, int root, CallSite site) const {
  group_->queue().run(in_place_call(info(), Op::broadcast, tensor, {}, root, site));
}

Work ProcessGroup::broadcast_async(const Tensor& tensor, int root, CallSite site) const {
  return start(in_place_call(info(), Op::broadcast, tensor, {}, root, site));
}

void ProcessGroup::reduce(const Tensor& tensor, int root, ReduceOp op, CallSite site) const {
  group_->queue().run(in_place_call(info(), Op::reduce, tensor, op, root, site));
}

Work ProcessGroup::reduce_async(const Tensor& tensor, int root, ReduceOp op, CallSite site) const {
  return start(in_place_call(info(), Op::reduce, tensor, op, root, site));
}

void ProcessGroup::all_gather(const Tensor& whole, const Tensor& part, CallSite site) const {
  group_->queue().run(part_and_whole_call(info(), Op::all_gather, part, whole, {}, site));
}

Work ProcessGroup::all_gather_async(const Tensor& whole, const Tensor& part, CallSite site) const {
  return start(part_and_whole_call(info(), Op::all_gather, part, whole, {}, site));
}

void ProcessGroup::reduce_scatter(const Tensor& part, const Tensor& whole, ReduceOp op,
                                  CallSite site) const {
  group_->queue().run(part_and_whole_call(info(), Op::reduce_scatter, part, whole, op, site));
}

Work ProcessGroup::reduce_scatter_async(const Tensor& part, const Tensor& whole, ReduceOp op,
                                        CallSite site) const {
  return start(part_and_whole_call(info(), Op::reduce_scatter, part, whole, op, site));
}

void ProcessGroup::barrier(CallSite site) const {
  group_->queue().run({{.op = Op::barrier}, site});
}

Work ProcessGroup::barrier_async(CallSite site) const { return start({{.op = Op::barrier}, site}); }

void ProcessGroup::send(const Tensor& tensor, int peer, CallSite site) const {
  send_async(tensor, peer, site).wait();
}

Work ProcessGroup::send_async(const Tensor& tensor, int peer, CallSite site) const {
  return start(exchange_call(info(), "send", {{peer, tensor}}, {}, site));
}

void ProcessGroup::recv(const Tensor& tensor, int peer, CallSite site) const {
  recv_async(tensor, peer, site).wait();
}

Work ProcessGroup::recv_async(const Tensor& tensor, int peer, CallSite site) const {
  return start(exchange_call(info(), "recv", {}, {{peer, tensor}}, site));
}

void ProcessGroup::exchange(const std::vector<Message>& sends, const std::vector<Message>& receives,
                            CallSite site) const {
  group_->queue().run(exchange_call(info(), "exchange", sends, receives, site));
}

Work ProcessGroup::exchange_async(const std::vector<Message>& sends,
                                  const std::vector<Message>& receives, CallSite site) const {
  return start(exchange_call(info(), "exchange", sends, receives, site));
}

void ProcessGroup::progress() const { group_->queue().progress(); }

std::vector<std::string> ProcessGroup::all_gather_text(const std::string& text,
                                                       CallSite site) const {
  return group_->all_gather_text(text, site);
}

void ProcessGroup::abort(const std::string& reason) const { group_->abort(reason); }

}  // namespace lockstep::dist
