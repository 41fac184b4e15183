#include "apps/cli/command.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <cstring>

#include "apps/cli/parse.h"
#include "lockstep/dist/launch.h"
#include "lockstep/kernels/error.h"
#include "lockstep/kernels/os.h"

namespace lockstep::cli {
namespace {

Flag& add_bound(Flag& flag, const char* relation, double bound, bool (*holds)(double, double)) {
  flag.checks.emplace_back([=](const std::string& text) {
    if (holds(parse_real(text), bound)) return;
    throw InputError(fmt::format("must be {} {}, but got {}", relation, bound, text));
  });
  return flag;
}

// A full disk must not pass for success.
void flush_results() {
  if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return;
  throw Error(fmt::format("cannot write to standard output: {}", std::strerror(errno)));
}

}  // namespace

int64_t parse_integer(const std::string& text, int64_t low, int64_t high) {
  int64_t value = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (stop != end || error == std::errc::invalid_argument) {
    throw InputError(fmt::format("needs a whole number, but got \"{}\"", text));
  }
  if (error != std::errc() || value < low || value > high) {
    throw InputError(fmt::format("must be from {} to {}, but got {}", low, high, text));
  }
  return value;
}

double parse_real(const std::string& text) {
  char* stop = nullptr;
  const double value = std::strtod(text.c_str(), &stop);
  const bool decimal = text.find_first_not_of("0123456789+-.eE") == std::string::npos;
  if (text.empty() || !decimal || *stop != '\0' || !std::isfinite(static_cast<float>(value))) {
    throw InputError(fmt::format("needs a finite number, but got \"{}\"", text));
  }
  return value;
}

Flag& Flag::at_least(double low) {
  return add_bound(*this, "at least", low, [](double x, double bound) { return x >= bound; });
}

Flag& Flag::at_most(double high) {
  return add_bound(*this, "at most", high, [](double x, double bound) { return x <= bound; });
}

Flag& Flag::above(double low) {
  return add_bound(*this, "above", low, [](double x, double bound) { return x > bound; });
}

Flag& Flag::one_of(std::vector<std::string> words) {
  placeholder.clear();
  for (const std::string& word : words) placeholder += (placeholder.empty() ? "" : "|") + word;
  checks.emplace_back([words = std::move(words), list = placeholder](const std::string& text) {
    if (std::find(words.begin(), words.end(), text) != words.end()) return;
    throw InputError(fmt::format("must be one of {}, but got \"{}\"", list, text));
  });
  return *this;
}

Flag& Flag::required() {
  is_required = true;
  default_text.clear();
  return *this;
}

Flag& Flag::value_name(std::string name) {
  placeholder = std::move(name);
  return *this;
}

void Flag::set(const std::string& text) const {
  try {
    for (const auto& check : checks) check(text);
    store(text);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{} {}", names.substr(0, names.find(',')), error.what()));
  }
}

Command::Command(std::string name, std::string description)
    : name_(std::move(name)), description_(std::move(description)) {}

Command& Command::subcommand(std::string name, std::string description) {
  return subcommands_.emplace_back(std::move(name), std::move(description));
}

Flag& Command::custom(std::string names, std::string help,
                      std::function<void(const std::string&)> store) {
  return flags_.emplace_back(Flag{.names = std::move(names),
                                  .help = std::move(help),
                                  .placeholder = "TEXT",
                                  .store = std::move(store)});
}

void Command::rest(std::string usage, std::vector<std::string>& words) {
  rest_usage_ = std::move(usage);
  rest_ = &words;
}

std::string Command::number_text(double value) { return fmt::format("{:.7g}", value); }

int Command::execute(char** argv) {
  if (check_) check_();
  if (default_nproc_ > 0) {
    // A launcher overrides the default, while an explicit --nproc must agree with it.
    const bool launched = dist::under_launcher();
    if (nproc_ || !launched) {
      if (const auto code = dist::launch(nproc_.value_or(default_nproc_), argv)) return *code;
    }
    // Ranks share a pipe or a file, where only whole lines stay readable.
    if (launched) os::flush_each_line(stdout);
  }
  return action_();
}

int Command::main(int argc, char** argv) {
  try {
    // A recall may change the working directory, and the ranks get the words that it gave.
    std::string self = argv[0];
    if (std::filesystem::path(self).has_parent_path()) self = os::absolute(self).string();
    Command* chosen = parse(*this, {argv + 1, argv + argc});
    std::vector<char*> recalled = {self.data()};
    if (chosen != nullptr && !chosen->recalled_words_.empty()) {
      for (std::string& word : chosen->recalled_words_) recalled.push_back(word.data());
      recalled.push_back(nullptr);
      argv = recalled.data();
    }
    const int code = chosen == nullptr ? 0 : chosen->execute(argv);
    flush_results();
    return code;
  } catch (const std::exception& error) {
    return dist::report_error(error);
  }
}

}  // namespace lockstep::cli
