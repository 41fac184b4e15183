#include "lockstep/dist/os/exit_report.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "lockstep/dist/os/children.h"
#include "lockstep/dist/os/text.h"

namespace lockstep::dist::detail {
namespace {

// A record is its kind, its text and a zero byte.
constexpr char kPeerRecord = 'P';
constexpr char kErrorRecord = 'E';
constexpr char kNoJobRecord = 'N';
constexpr char kMeetingRecord = 'M';
constexpr char kExitRecord = 'X';
constexpr char kRecoveryRecord = 'R';
constexpr char kDropRecord = 'D';

bool send_record(char kind, std::string_view text) {
  const char* address = std::getenv(kChannelVariable);
  if (address == nullptr) return false;
  const int channel = std::atoi(address);
  return channel_address(channel) == address &&
         write_to_channel(channel, kind + std::string(text) + '\0');
}

}  // namespace

void note_peer_failure(std::string_view culprit) noexcept { send_record(kPeerRecord, culprit); }

void note_no_job() noexcept { send_record(kNoJobRecord, ""); }

void note_meeting(double timeout, double wait_limit) noexcept {
  send_record(kMeetingRecord, fmt::format("{:.0f} {:.0f}", 1000 * timeout, 1000 * wait_limit));
  static const int rank_process = process_id();  // And not a fork of it.
  [[maybe_unused]] static const int registered = std::atexit([] {
    if (process_id() == rank_process) send_record(kExitRecord, "");
  });
}

void note_recovery(const std::vector<int>& dropped_pids) noexcept {
  send_record(kRecoveryRecord, "");
  for (const int pid : dropped_pids) send_record(kDropRecord, std::to_string(pid));
}

bool send_error(std::string_view message) noexcept { return send_record(kErrorRecord, message); }

ExitReport parse_exit_report(std::string_view received) {
  ExitReport report;
  while (!received.empty()) {
    const std::string_view record = received.substr(0, received.find('\0'));
    if (record.starts_with(kPeerRecord)) {
      report.blames_peer = true;
      report.culprit = record.substr(1);
    }
    if (record.starts_with(kRecoveryRecord)) {
      report.is_elastic = true;
      report.blames_peer = false;
    }
    if (record.starts_with(kDropRecord))
      report.dropped_pids.push_back(static_cast<int>(parse_integer(record.substr(1)).value_or(0)));
    if (record.starts_with(kNoJobRecord)) report.has_no_job = true;
    if (record.starts_with(kExitRecord)) report.is_exiting = true;
    if (record.starts_with(kMeetingRecord)) {
      const size_t space = std::min(record.find(' '), record.size());
      const auto seconds = [](std::string_view milliseconds) {
        return 1e-3 *
               static_cast<double>(
                   parse_integer(milliseconds.substr(milliseconds.empty() ? 0 : 1)).value_or(0));
      };
      report.has_met = true;
      report.is_exiting = false;  // A script may run one program after another.
      report.timeout = seconds(record.substr(0, space));
      report.wait_limit = seconds(record.substr(space));
    }
    if (record.starts_with(kErrorRecord)) {
      if (!report.error.empty()) report.error += '\n';
      report.error += record.substr(1);
    }
    received.remove_prefix(std::min(received.size(), record.size() + 1));
  }
  return report;
}

}  // namespace lockstep::dist::detail
