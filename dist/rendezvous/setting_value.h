#pragma once

#include <optional>
#include <string>

namespace lockstep::dist::detail {

// A setting's text and where it came from. Each reader throws an InputError that names both.
struct Sourced {
  // Empty if the variable is unset or empty.
  static std::optional<Sourced> variable(const char* name);

  int integer(int least, int most) const;
  double number(double least, double most) const;
  // "RANK=3"
  std::string to_string() const;
  [[noreturn]] void refuse(const std::string& expected) const;

  std::string text, source;
};

}  // namespace lockstep::dist::detail
