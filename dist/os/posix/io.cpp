#include "lockstep/dist/os/io.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cmath>

#include "lockstep/dist/os/posix/native.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

pollfd poll_entry(int number, Ready ready) {
  constexpr short kEvents[] = {POLLIN, POLLOUT, POLLIN | POLLOUT};
  return {number, kEvents[static_cast<int>(ready)], 0};
}

int poll_timeout(double seconds) {
  return static_cast<int>(std::ceil(std::max(seconds, 0.) * 1000));
}

}  // namespace

Handle::~Handle() {
  if (number_ < 0) return;
  const int cause = errno;  // Of whatever failure is closing this.
  close(number_);
  errno = cause;
}

void Handle::make_private_and_nonblocking() const {
  fcntl(number_, F_SETFD, FD_CLOEXEC);
  fcntl(number_, F_SETFL, O_NONBLOCK);
}

Pipe::Pipe(Use use) {
  const bool of_sockets = use == for_reports;
  int ends[2];
  LOCKSTEP_REQUIRE((of_sockets ? socketpair(AF_UNIX, SOCK_STREAM, 0, ends) : pipe(ends)) == 0,
                   "cannot open a pipe: {}. Raise `ulimit -n`.", os::last_error().message());
  reader = Handle(ends[0]);
  writer = Handle(ends[1]);
  reader.make_private_and_nonblocking();
  fcntl(ends[1], F_SETFD, FD_CLOEXEC);
}

void reserve_standard_streams() {
  for (const int number : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    // The lowest free number is this one.
    if (fcntl(number, F_GETFD) < 0)
      open("/dev/null", number == STDERR_FILENO ? O_WRONLY : O_RDONLY);
  }
}

const Handle& standard_stream(bool of_errors) {
  // Never destroyed, so never closed.
  static const auto* const streams = new std::pair(Handle(STDOUT_FILENO), Handle(STDERR_FILENO));
  return of_errors ? streams->second : streams->first;
}

const size_t kPipeBytes = PIPE_BUF;

std::optional<size_t> bytes_moved(ptrdiff_t result) {
  if (result >= 0) return static_cast<size_t>(result);
  if (errno == EAGAIN || errno == EWOULDBLOCK || errno == EINTR) return 0;
  return std::nullopt;
}

std::optional<size_t> read_some(const Handle& pipe, std::span<char> into) {
  const ssize_t result = read(pipe.number(), into.data(), into.size());
  return result == 0 ? std::nullopt : bytes_moved(result);
}

std::optional<size_t> write_some(const Handle& pipe, std::string_view text) {
  return bytes_moved(write(pipe.number(), text.data(), text.size()));
}

bool wait_for(const Handle& handle, Ready ready, double seconds) {
  pollfd entry = poll_entry(handle.number(), ready);
  return poll(&entry, 1, poll_timeout(seconds)) > 0;
}

void Poller::wait(double seconds) {
  std::vector<pollfd> entries(watched_.size());
  for (size_t i = 0; i < entries.size(); ++i) entries[i] = std::apply(poll_entry, watched_[i]);
  poll(entries.data(), entries.size(), poll_timeout(seconds));
  ready_.clear();
  for (const pollfd& entry : entries) {
    if (entry.revents == 0) continue;
    ready_.resize(std::max<size_t>(ready_.size(), entry.fd + 1));
    ready_[entry.fd] = true;
  }
}

}  // namespace lockstep::dist::detail
