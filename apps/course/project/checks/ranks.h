#pragma once

#include <lockstep/dist/process_group.h>

#include <functional>

namespace course {

using namespace lockstep;
using dist::CallSite;  // The line that made a call. It fills itself in, for the checks' messages.

class Journal;

// An all-reduce that is under way. Its tensor holds the sum once wait() has returned.
class Pending {
 public:
  Pending() = default;
  void wait(CallSite site = CallSite::here()) const {
    if (finish_) finish_(site);
  }

 private:
  friend class Ranks;
  std::function<void(CallSite)> finish_;
};

// This process's way to the others: Lockstep's ProcessGroup, with a note made of every call.
// Tensors must be contiguous, and are written in place. They may be empty.
class Ranks {
 public:
  int rank() const { return group_.rank(); }
  int size() const { return group_.world_size(); }

  // Each returns once the other rank has made the matching call, with as many numbers.
  void send(const Tensor& outgoing, int to, CallSite site = CallSite::here());
  void recv(const Tensor& incoming, int from, CallSite site = CallSite::here());
  // A send and a recv at the same time, in one hop.
  void exchange(const Tensor& outgoing, int to, const Tensor& incoming, int from,
                CallSite site = CallSite::here());

  // From exercise 7 on. All ranks must make the same of these calls, in the same order.
  void broadcast(const Tensor& data, int root, CallSite site = CallSite::here());
  void all_reduce(const Tensor& data, CallSite site = CallSite::here());  // The sum.
  Pending all_reduce_async(const Tensor& data, CallSite site = CallSite::here());

  // For the checks.
  Ranks(const dist::ProcessGroup& group, Journal& journal) : group_(group), journal_(journal) {}
  // The usual causes of a peer that is past the last rank, and of one that is the caller.
  std::string cause_of_high_peer =
      "a missing % size, or code that works only if the number of ranks is a power of two.";
  std::string cause_of_own_peer =
      "a loop that runs once too often. A lone rank has nothing to send.";
  Journal& journal() { return journal_; }
  int process_id() const { return group_.info().ranks[rank()].pid; }

 private:
  void transfer(const Tensor* outgoing, int to, const Tensor* incoming, int from, CallSite site);
  Pending start(const std::string& name, const Tensor& data, CallSite site,
                const std::function<dist::Work(const Tensor&)>& call);

  const dist::ProcessGroup& group_;
  Journal& journal_;
  int collectives_ = 0;
};

}  // namespace course
