#pragma once

#include <vector>

#include "lockstep/dist/os/clock.h"
#include "lockstep/kernels/os.h"

// Handles, and waiting for them. Where a call of this folder fails, os::last_error() tells why.
namespace lockstep::dist::detail {

// Owns a socket, an end of a pipe or a piece of shared memory.
class Handle {
 public:
  explicit Handle(int number = -1) : number_(number) {}
  Handle(Handle&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Handle& operator=(Handle other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Handle();

  int number() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }
  void make_private_and_nonblocking() const;

 private:
  int number_;
};

// The reader never blocks. The writer does, as a child process expects.
struct Pipe {
  enum Use : uint8_t {
    for_waking,   // Within this process.
    for_output,   // Of a child.
    for_reports,  // From a child, which can write to it without SIGPIPE.
  };
  explicit Pipe(Use use = for_waking);
  Handle reader, writer;
};

// A standard stream that was closed would give its number to the next pipe, socket or file. This
// puts a stand-in there. Writing to the one for standard output still fails.
void reserve_standard_streams();
const Handle& standard_stream(bool of_errors);
// A pipe that is ready for writing takes this much at once.
extern const size_t kPipeBytes;

// Each returns the bytes moved, which may be none, or nothing once the other end has gone.
std::optional<size_t> read_some(const Handle& pipe, std::span<char> into);
std::optional<size_t> write_some(const Handle& pipe, std::string_view text);

enum class Ready : uint8_t { to_read, to_write, for_either };

// False if the time passed first.
bool wait_for(const Handle& handle, Ready ready, double seconds = kTickSeconds);

// Sleeps on many handles.
class Poller {
 public:
  void clear() { watched_.clear(); }
  void watch(const Handle& handle, Ready ready = Ready::to_read) {
    if (handle) watched_.emplace_back(handle.number(), ready);
  }
  void wait(double seconds = kTickSeconds);
  bool ready(const Handle& handle) const {
    return static_cast<size_t>(handle.number()) < ready_.size() && ready_[handle.number()];
  }

 private:
  std::vector<std::pair<int, Ready>> watched_;
  std::vector<bool> ready_;  // By number.
};

// Lets one thread end another's Poller::wait.
class Waker {
 public:
  Waker() { pipe_.writer.make_private_and_nonblocking(); }
  const Handle& handle() const { return pipe_.reader; }
  void wake() const { write_some(pipe_.writer, "!"); }  // A full pipe is awake already.
  void reset(const Poller& poller) const {
    char calls[256];
    if (poller.ready(pipe_.reader)) read_some(pipe_.reader, calls);
  }

 private:
  Pipe pipe_;
};

}  // namespace lockstep::dist::detail
