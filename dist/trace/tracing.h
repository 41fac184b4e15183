#pragma once

#include <filesystem>

#include "lockstep/dist/rendezvous/rendezvous.h"
#include "lockstep/dist/trace/delivery.h"
#include "lockstep/dist/trace/recorder.h"
#include "lockstep/dist/trace/subscription.h"
#include "lockstep/dist/transport/group_state.h"

namespace lockstep::dist::detail {

// A group's trace, from its setup to the file that rank 0 writes.
class Tracing {
 public:
  // Not if another group of this process is being traced.
  static bool is_wanted(const Settings& settings);
  Tracing(const GroupInfo& info, GroupState& state, const Connections& connections);
  ~Tracing();

  // Null but on rank 0 of several.
  TraceReceiver* receiver() { return receiver_ ? &*receiver_ : nullptr; }
  // Before setup's last collective, so that rank 0 then knows whom to expect. Throws an InputError
  // if rank 0 cannot write in the folder.
  void connect();
  void start();
  // Waits for a bounded time, and tells of its troubles in notices: the job's own error matters
  // more. Only the first call counts.
  void finish(bool by_exception) noexcept;

 private:
  TracePart own_part(const std::function<int64_t(int64_t)>& shared_ns) const;
  void hand_in(double seconds);
  void write(double seconds, const std::string& failure);

  const GroupInfo& info_;
  GroupState& state_;
  const int rank_;
  const Peer coordinator_;
  const bool same_machine_;
  const std::string session_;
  const int64_t origin_ns_ = activity::now_ns();
  std::filesystem::path folder_;
  std::optional<TraceReceiver> receiver_;  // On rank 0, unless it is alone.
  std::optional<TraceSender> sender_;      // On the others, if rank 0 answered.
  std::optional<Recorder> recorder_;
  std::optional<Subscription> subscription_;
};

// The parts go by rank, and rank 0's is among them. `failure` is empty if the job ended well.
// docs/explain.md describes the format.
void write_trace_file(const std::filesystem::path& path, const std::map<int, TracePart>& parts,
                      const GroupInfo& info, const std::string& failure);

}  // namespace lockstep::dist::detail
