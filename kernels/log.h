#pragma once

#include <functional>
#include <string_view>

namespace lockstep {

using LogSink = std::function<void(std::string_view message)>;

// Replaces where the library's notices go. An empty sink restores standard error. A sink is called
// from any thread, one message at a time.
void set_log_sink(LogSink sink);
void log_notice(std::string_view message);

}  // namespace lockstep
