#include "lockstep/dist/launcher/output.h"

namespace lockstep::dist::detail {

// In pieces that a pipe takes at once.
void Console::write(bool is_error, std::string_view text) {
  queued_bytes_ += text.size();
  if (!queue_.empty() && queue_.back().is_error == is_error &&
      queue_.back().text.size() + text.size() <= kPipeBytes) {
    queue_.back().text += text;
    return;
  }
  for (size_t start = 0; start < text.size(); start += kPipeBytes) {
    queue_.push_back({is_error, std::string(text.substr(start, kPipeBytes))});
  }
}

void Console::notice(std::string_view message) {
  write(/*is_error=*/true, "lockstep: " + std::string(message) + "\n");
}

void Console::flush(bool wait) {
  while (!queue_.empty()) {
    auto& [is_error, text] = queue_.front();
    if (!wait_for(standard_stream(is_error), Ready::to_write, wait ? kTickSeconds : 0)) {
      if (wait) continue;
      return;
    }
    const std::optional<size_t> written = write_some(standard_stream(is_error), text);
    if (!written) error_ = os::last_error();
    const size_t done = written.value_or(text.size());
    queued_bytes_ -= done;
    if (text.erase(0, done).empty()) queue_.pop_front();
  }
}

}  // namespace lockstep::dist::detail
