#pragma once

#include <string>
#include <string_view>
#include <vector>

// What a rank tells Lockstep's launcher about its own failure. The order of exits cannot show the
// cause: a rank that throws closes its sockets while it unwinds, and its peers may be gone first.
namespace lockstep::dist::detail {

constexpr const char* kChannelVariable = "LOCKSTEP_LAUNCHER_CHANNEL";

// In a rank: if it now fails, that is because of another rank, or of all together. The culprit is
// such as "rank 2", where it is known.
void note_peer_failure(std::string_view culprit = "") noexcept;
// In a rank: the job cannot form, and the other machines need not be told. A restart is in vain.
void note_no_job() noexcept;
// In a rank: it has met the others, with these limits in seconds. It will also tell when it exits.
void note_meeting(double timeout, double wait_limit) noexcept;
// In a rank of an elastic job: all is well, again. The job goes on without these processes.
void note_recovery(const std::vector<int>& dropped_pids) noexcept;
// In a rank: hands over the message. False if no launcher of ours takes it.
bool send_error(std::string_view message) noexcept;

struct ExitReport {
  bool blames_peer = false;
  std::string error, culprit;
  bool has_no_job = false, has_met = false, is_exiting = false;
  double timeout = 0, wait_limit = 0;
  bool is_elastic = false;
  std::vector<int> dropped_pids;
};
ExitReport parse_exit_report(std::string_view received);

}  // namespace lockstep::dist::detail
