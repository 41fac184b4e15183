#include "lockstep/kernels/log.h"

#include <cstdio>
#include <mutex>
#include <string>

namespace lockstep {
namespace {

struct Log {
  std::recursive_mutex mutex;
  LogSink sink;
};

// Never destroyed: other static objects may log as they go.
Log& the_log() {
  static Log& log = *new Log;
  return log;
}

}  // namespace

void set_log_sink(LogSink sink) {
  const std::lock_guard lock(the_log().mutex);
  the_log().sink = std::move(sink);
}

void log_notice(std::string_view message) {
  const std::lock_guard lock(the_log().mutex);
  if (the_log().sink) return the_log().sink(message);
  // One write, so that lines of different ranks do not mix.
  const std::string line = "lockstep: " + std::string(message) + "\n";
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace lockstep
