#pragma once

#include "lockstep/dist/collectives/queue.h"
#include "lockstep/dist/group/process_settings.h"
#include "lockstep/dist/monitor/monitor.h"
#include "lockstep/dist/os/process.h"
#include "lockstep/dist/trace/tracing.h"

namespace lockstep::dist::detail {

// What a ProcessGroup is a handle to. Its constructor is rank setup.
class Group {
 public:
  explicit Group(const Settings& settings);
  ~Group();

  const GroupInfo& info() const { return info_; }
  Queue& queue();

  std::vector<std::string> all_gather_text(const std::string& text, CallSite site);
  void abort(const std::string& reason);

  // ---- For an elastic job, which gives one Group one set of ranks after another

  // Ends what the constructor or form began. Until the next form, collectives throw.
  void dissolve();
  void form(const Settings& settings, Connections connections, int64_t generation);
  const std::vector<Peer>& peers() const { return peers_; }
  std::optional<Failure> failure();
  // Fails the group as this rank's death would.
  void break_up(const std::string& reason);
  int threads_given() const { return threads_given_; }
  void note_joined() { info_.settings.join.clear(); }
  // While no collective is under way, what is read from the GPU is right even after a failure.
  void trust_results(bool trusts) { trusts_results_.store(trusts, std::memory_order_relaxed); }

  Handle master_listener;  // Where rank 0 met the others.
  std::function<void()> before_call;

 private:
  void set_up_backends(const std::vector<Peer>& peers);

  GroupInfo info_;
  const int exceptions_at_birth_ = std::uncaught_exceptions();
  std::shared_ptr<const ProcessSettings> process_;
  std::vector<Peer> peers_;
  int threads_given_ = 0;
  std::atomic<bool> trusts_results_ = false;
  std::optional<GroupState> state_;
  std::shared_ptr<DataBackend> device_backend_;
  std::optional<Tracing> tracing_;  // None unless a trace is wanted.
  std::optional<Mesh> mesh_;
  std::optional<Monitor> monitor_;  // None in a world of one.
  std::optional<Queue> queue_;
  std::optional<AtExit> at_exit_;
};

}  // namespace lockstep::dist::detail
