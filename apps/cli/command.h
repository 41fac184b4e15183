#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

// Describes a program's flags. Only parse.cpp includes CLI11, which is slow to compile.
namespace lockstep::cli {

// Whole words only: "12x", "0x10" and "nan" are refused with an InputError.
int64_t parse_integer(const std::string& text, int64_t low, int64_t high);
double parse_real(const std::string& text);

struct Flag {
  Flag& at_least(double low);
  Flag& at_most(double high);
  Flag& above(double low);
  Flag& one_of(std::vector<std::string> words);
  Flag& required();
  // What --help calls the value, such as DIR.
  Flag& value_name(std::string name);
  // Checks the text and stores it, or throws an InputError that names the flag.
  void set(const std::string& text) const;

  std::string names;  // "--lr", "--nproc-per-node,--nproc", or a bare word for a positional.
  std::string help;
  std::string placeholder;  // Empty for a switch, which takes no value.
  std::string default_text;
  bool is_required = false;
  bool repeats = false;  // Stores each occurrence, and not only the last.
  std::vector<std::function<void(const std::string&)>> checks;
  std::function<void(const std::string&)> store;
};

// A flag as it was given.
struct Argument {
  std::string name;                  // The first of its names.
  std::optional<std::string> value;  // None for a switch.
  bool is_path = false;
};
using Arguments = std::vector<Argument>;

class Command {
 public:
  Command(std::string name, std::string description);
  Command(const Command&) = delete;
  Command& operator=(const Command&) = delete;

  Command& subcommand(std::string name, std::string description);

  // A T that lives as long as this command, to hold its flags' values.
  template <class T>
  T& state() {
    return *static_cast<T*>(state_.emplace_back(std::make_shared<T>()).get());
  }

  // `value` holds the default. It is a bool (a switch), an integer, a real, a string, a path, or a
  // std::optional of one, which stays empty unless the flag is given.
  template <class T>
  Flag& flag(std::string names, T& value, std::string help) {
    Flag& added = custom(std::move(names), std::move(help),
                         [&value](const std::string& text) { assign(value, text); });
    describe(added, value);
    return added;
  }
  // `store` gets the text, and may throw an InputError.
  Flag& custom(std::string names, std::string help, std::function<void(const std::string&)> store);
  // Takes, untouched, every word from the first that is no flag of this command, or after "--".
  void rest(std::string usage, std::vector<std::string>& words);

  // Adds --device, --devices and --threads, which set their LOCKSTEP_* variables.
  void device_flags();
  // Adds --elastic, --min-ranks and --join in the same way, for a program that has a Trainer.
  void elastic_flags();
  // Adds all of the common flags. The action then runs once in each of --nproc ranks.
  void runs_on_ranks(int default_nproc = 1);

  // If a required flag is missing, `function` may give all the flags to use in place of those
  // given.
  using Recall = std::function<std::optional<Arguments>(const Arguments& given)>;
  void recall(Recall function) { recall_ = std::move(function); }
  const Arguments& given() const { return given_; }

  // Runs before any rank starts, and again in each: the place for cheap checks of flags and paths.
  void check(std::function<void()> function) { check_ = std::move(function); }
  // `function` returns nothing, or the exit code.
  template <class Function>
  void action(Function function) {
    if constexpr (std::is_void_v<decltype(function())>) {
      action_ = [function] { return function(), 0; };
    } else {
      action_ = function;
    }
  }

  // Parses, runs the chosen action, reports its error, and returns the exit code.
  int main(int argc, char** argv);

 private:
  friend class Parser;

  template <class T>
  static void assign(std::optional<T>& value, const std::string& text) {
    assign(value.emplace(), text);
  }
  template <class T>
  static void assign(T& value, const std::string& text) {
    if constexpr (std::is_same_v<T, bool>) {
      value = true;
    } else if constexpr (std::is_integral_v<T>) {
      using Limits = std::numeric_limits<T>;
      const auto high = static_cast<int64_t>(Limits::max() & INT64_MAX);
      value = static_cast<T>(parse_integer(text, Limits::min(), high));
    } else if constexpr (std::is_floating_point_v<T>) {
      value = static_cast<T>(parse_real(text));
    } else {
      value = text;
    }
  }

  template <class T>
  static void describe(Flag& flag, const std::optional<T>&) {
    describe(flag, T{});
    flag.default_text.clear();
  }
  template <class T>
  static void describe(Flag& flag, const T& value) {
    if constexpr (std::is_same_v<T, bool>) {
      flag.placeholder.clear();
    } else if constexpr (std::is_arithmetic_v<T>) {
      flag.placeholder = std::is_integral_v<T> ? "N" : "X";
      flag.default_text = number_text(static_cast<double>(value));
    } else if constexpr (std::is_same_v<T, std::filesystem::path>) {
      flag.placeholder = "PATH";
      flag.default_text = value.string();
    } else {
      flag.placeholder = "TEXT";
      flag.default_text = value;
    }
  }
  static std::string number_text(double value);

  int execute(char** argv);

  std::string name_;
  std::string description_;
  std::list<Flag> flags_;
  std::list<Command> subcommands_;
  std::vector<std::shared_ptr<void>> state_;
  std::string rest_usage_;
  std::vector<std::string>* rest_ = nullptr;
  std::optional<int> nproc_;
  int default_nproc_ = 0;  // 0: the command starts no ranks.
  Arguments given_;
  Recall recall_;
  std::vector<std::string> recalled_words_;
  std::function<void()> check_;
  std::function<int()> action_;
};

}  // namespace lockstep::cli
