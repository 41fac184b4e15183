#include "lockstep/dist/os/exit_report.h"

#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

namespace lockstep::dist::detail {
namespace {

// A record is its kind, its text and a zero byte.
constexpr char kPeerRecord = 'P';
constexpr char kErrorRecord = 'E';

bool send_record(char kind, std::string_view text) {
  const char* address = std::getenv(kChannelVariable);
  if (address == nullptr) return false;
  const int channel = std::atoi(address);
  if (channel_address(channel) != address) return false;

  const std::string record = kind + std::string(text) + '\0';
  for (std::string_view rest = record; !rest.empty();) {
    const ssize_t sent = send(channel, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    if (sent > 0) rest.remove_prefix(sent);
  }
  return true;
}

}  // namespace

void note_peer_failure() noexcept { send_record(kPeerRecord, ""); }

bool send_error(std::string_view message) noexcept { return send_record(kErrorRecord, message); }

// With the inode, as a wrapper script may pass the variable on but reuse the descriptor's number.
std::string channel_address(int descriptor) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0 || !S_ISSOCK(status.st_mode)) return "none";
  return fmt::format("{}:{}", descriptor, status.st_ino);
}

ExitReport parse_exit_report(std::string_view received) {
  ExitReport report;
  while (!received.empty()) {
    const std::string_view record = received.substr(0, received.find('\0'));
    if (record.starts_with(kPeerRecord)) report.blames_peer = true;
    if (record.starts_with(kErrorRecord)) {
      if (!report.error.empty()) report.error += '\n';
      report.error += record.substr(1);
    }
    received.remove_prefix(std::min(received.size(), record.size() + 1));
  }
  return report;
}

}  // namespace lockstep::dist::detail
