#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lockstep/dist/types.h"

namespace lockstep::dist {

class ProcessGroup;

namespace detail {
class Group;
Group& group_of(const ProcessGroup& handle);
struct Call;
struct QueuedCall;
}  // namespace detail

// A collective that has been queued. The group keeps its tensors alive until it has finished, even
// if this handle is dropped; the caller leaves their elements alone until wait() returns.
class Work {
 public:
  Work() = default;  // Already finished.
  Work(const Work&) = default;
  Work(Work&&) = default;
  Work& operator=(Work other) noexcept {
    call_.swap(other.call_);
    group_.swap(other.group_);
    return *this;
  }

  // For GPU tensors it is the compute stream that waits for the data, not the host.
  void wait() const;
  // Moves the queue along without blocking. True if wait() would return at once.
  bool test() const;

 private:
  friend class ProcessGroup;
  std::shared_ptr<detail::Group> group_;
  std::shared_ptr<detail::QueuedCall> call_;  // Must go before its group does.
};

// A cheap handle to all the ranks of a job; the last copy says goodbye to them. Every rank calls
// the same collectives in the same order, on contiguous tensors, which are written in place and
// outside autograd. After a failure anywhere in the job, every call throws its cause. In an
// elastic job, every handle follows the changes of ranks.
class ProcessGroup {
 public:
  int rank() const { return info().settings.rank; }
  int world_size() const { return info().settings.world_size; }
  Device device() const { return info().device; }
  const GroupInfo& info() const;

  // Every rank ends with the same bits.
  void all_reduce(const Tensor& tensor, ReduceOp op = ReduceOp::sum,
                  CallSite site = CallSite::here()) const;
  void broadcast(const Tensor& tensor, int root = 0, CallSite site = CallSite::here()) const;
  // Only the root's tensor changes.
  void reduce(const Tensor& tensor, int root = 0, ReduceOp op = ReduceOp::sum,
              CallSite site = CallSite::here()) const;
  // `whole` is world_size() times as long as `part`, which may be this rank's own slice of it.
  void all_gather(const Tensor& whole, const Tensor& part, CallSite site = CallSite::here()) const;
  void reduce_scatter(const Tensor& part, const Tensor& whole, ReduceOp op = ReduceOp::sum,
                      CallSite site = CallSite::here()) const;
  void barrier(CallSite site = CallSite::here()) const;

  // Only the ranks named take part. Messages between two ranks match in order, and must agree in
  // dtype and length. A send may wait for its recv; exchange has all its messages in flight at
  // once.
  void send(const Tensor& tensor, int peer, CallSite site = CallSite::here()) const;
  void recv(const Tensor& tensor, int peer, CallSite site = CallSite::here()) const;
  void exchange(const std::vector<Message>& sends, const std::vector<Message>& receives,
                CallSite site = CallSite::here()) const;

  // The same, queued. Collectives run one at a time in order; adjacent messages run together.
  Work all_reduce_async(const Tensor& tensor, ReduceOp op = ReduceOp::sum,
                        CallSite site = CallSite::here()) const;
  Work broadcast_async(const Tensor& tensor, int root = 0, CallSite site = CallSite::here()) const;
  Work reduce_async(const Tensor& tensor, int root = 0, ReduceOp op = ReduceOp::sum,
                    CallSite site = CallSite::here()) const;
  Work all_gather_async(const Tensor& whole, const Tensor& part,
                        CallSite site = CallSite::here()) const;
  Work reduce_scatter_async(const Tensor& part, const Tensor& whole, ReduceOp op = ReduceOp::sum,
                            CallSite site = CallSite::here()) const;
  Work barrier_async(CallSite site = CallSite::here()) const;
  Work send_async(const Tensor& tensor, int peer, CallSite site = CallSite::here()) const;
  Work recv_async(const Tensor& tensor, int peer, CallSite site = CallSite::here()) const;
  Work exchange_async(const std::vector<Message>& sends, const std::vector<Message>& receives,
                      CallSite site = CallSite::here()) const;
  // Moves what can be moved now. Nearly free with nothing queued, or if a thread does the moving.
  void progress() const;

  // Every rank's text, by rank: at most 64 MiB in all.
  std::vector<std::string> all_gather_text(const std::string& text,
                                           CallSite site = CallSite::here()) const;
  // Fails the job: every rank throws an error that gives this rank and the reason.
  void abort(const std::string& reason) const;

 private:
  friend detail::Group& detail::group_of(const ProcessGroup& handle);
  friend ProcessGroup init_process_group(const Options& options);
  explicit ProcessGroup(std::shared_ptr<detail::Group> group) : group_(std::move(group)) {}
  Work start(detail::Call call) const;

  std::shared_ptr<detail::Group> group_;
};

// Finds the other ranks and chooses this rank's device and threads. It never starts processes:
// a program that was started alone gets a world of one.
ProcessGroup init_process_group(const Options& options = {});

}  // namespace lockstep::dist
