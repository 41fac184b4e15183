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
  Queue& queue() { return *queue_; }

  std::vector<std::string> all_gather_text(const std::string& text, CallSite site);
  void abort(const std::string& reason);

 private:
  void set_up_backends(const std::vector<Peer>& peers);

  GroupInfo info_;
  const int exceptions_at_birth_ = std::uncaught_exceptions();
  std::shared_ptr<const ProcessSettings> process_;
  GroupState state_;
  std::shared_ptr<DataBackend> device_backend_;
  std::optional<Tracing> tracing_;  // None unless a trace is wanted.
  std::optional<Mesh> mesh_;
  std::optional<Monitor> monitor_;  // None in a world of one.
  std::optional<Queue> queue_;
  std::optional<AtExit> at_exit_;
};

}  // namespace lockstep::dist::detail
