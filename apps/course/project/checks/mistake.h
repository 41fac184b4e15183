#pragma once

// How a check says that something is wrong.

#include <sstream>
#include <stdexcept>

namespace course {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

inline std::string counted(int64_t count, const char* thing) {
  return text(count, ' ', thing, count == 1 ? "" : "s");
}

struct Mistake : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The student's code reached blank(). The text is the place.
struct Blank : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The library ended a call.
struct Lost : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline std::string with_cause(const std::string& what, const std::string& cause) {
  return text(what, "\nUsual cause: ", cause);
}

[[noreturn]] inline void fail(const std::string& what, const std::string& cause) {
  throw Mistake(with_cause(what, cause));
}

}  // namespace course
