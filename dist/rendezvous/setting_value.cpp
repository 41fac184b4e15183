#include "lockstep/dist/rendezvous/setting_value.h"

#include <locale>
#include <sstream>

#include "lockstep/dist/os/text.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {

std::optional<Sourced> Sourced::variable(const char* name) {
  std::string text = environment(name);
  return text.empty() ? std::nullopt : std::optional(Sourced{std::move(text), name});
}

int Sourced::integer(int least, int most) const {
  const auto value = parse_integer(text);
  if (!value || *value < least || *value > most) {
    refuse(fmt::format("a whole number from {} to {}", least, most));
  }
  return static_cast<int>(*value);
}

double Sourced::number(double least, double most) const {
  std::istringstream stream(text);
  stream.imbue(std::locale::classic());
  double value = 0;
  if (!(stream >> value) || !stream.eof() || value < least || value > most) {
    refuse(fmt::format("a number from {:g} to {:g}", least, most));
  }
  return value;
}

std::string Sourced::to_string() const { return fmt::format("{}={}", source, printable(text)); }

void Sourced::refuse(const std::string& expected) const {
  fail<InputError>("{} is not valid: it must be {}", to_string(), expected);
}

}  // namespace lockstep::dist::detail
