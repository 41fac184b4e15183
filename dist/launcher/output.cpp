#include "lockstep/dist/launcher/output.h"

#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <climits>

namespace lockstep::dist::launcher {

// In pieces of at most PIPE_BUF bytes: a pipe that polls as writable takes that much at once.
void Console::write(int stream, std::string_view text) {
  queued_bytes_ += text.size();
  if (waiting_stream() >= 0 && queue_.back().stream == stream &&
      queue_.back().text.size() + text.size() <= PIPE_BUF) {
    queue_.back().text += text;
    return;
  }
  for (size_t start = 0; start < text.size(); start += PIPE_BUF) {
    queue_.push_back({stream, std::string(text.substr(start, PIPE_BUF))});
  }
}

void Console::notice(std::string_view message) {
  write(STDERR_FILENO, "lockstep: " + std::string(message) + "\n");
}

void Console::flush(int wait_ms) {
  while (!queue_.empty()) {
    Piece& piece = queue_.front();
    pollfd watch{piece.stream, POLLOUT, 0};
    if (poll(&watch, 1, wait_ms) == 0) return;
    const ssize_t written = ::write(piece.stream, piece.text.data(), piece.text.size());
    if (written < 0 && (errno == EINTR || errno == EAGAIN)) continue;
    if (written < 0) error_ = errno;
    const size_t done = written < 0 ? piece.text.size() : written;
    queued_bytes_ -= done;
    if (piece.text.erase(0, done).empty()) queue_.pop_front();
  }
}

}  // namespace lockstep::dist::launcher
