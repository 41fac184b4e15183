#include "apps/cli/parse.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <cstdio>
#include <optional>

#include "lockstep/kernels/error.h"

namespace lockstep::cli {

// Translates Commands to CLI11. Only those on the command line get their flags, as every rank of a
// short job pays for this.
class Parser {
 public:
  Parser(Command& root, std::vector<std::string> words)
      : root_(root), words_(std::move(words)), app_(root.description_, root.name_) {
    app_.set_version_flag("--version", "lockstep " LOCKSTEP_VERSION);
    app_.get_formatter()->column_width(36);
    declare(root, app_, 0);
  }

  Command* parse() {
    std::reverse(words_.begin(), words_.end());
    try {
      app_.parse(words_);
    } catch (const CLI::Success& request) {
      store_values();
      app_.exit(request);
      return nullptr;
    } catch (const CLI::ParseError& error) {
      if (chosen_->recall_ && dynamic_cast<const CLI::RequiredError*>(&error) != nullptr) {
        // A misspelt flag is the likelier mistake, and its value would pass for a positional.
        if (app_.remaining_size(true) > 0) refuse(CLI::ExtrasError(app_.remaining(true)).what());
        if (recall()) return Parser(root_, chosen_->recalled_words_).parse();
      }
      store_values();
      refuse(error.what());
    }
    store_values();
    if (!chosen_->action_) refuse("a command is needed, one of" + subcommand_names());
    if (chosen_->rest_ != nullptr && chosen_->rest_->empty()) {
      refuse(chosen_->rest_usage_ + " is missing");
    }
    return chosen_;
  }

 private:
  // `next` is the index of the first word after the command's name.
  void declare(Command& command, CLI::App& app, size_t next) {
    app.allow_windows_style_options(false);  // /data is a path on every system.
    chosen_ = &command;
    path_ += command.name_ + " ";
    for (const Flag& flag : command.flags_) declare(flag, app);
    if (command.rest_ != nullptr) take_rest(command, app, next);
    app.require_subcommand(0, 1);
    for (Command& child : command.subcommands_) {
      CLI::App& child_app = *app.add_subcommand(child.name_, child.description_);
      if (next >= words_.size() || words_[next] != child.name_) continue;
      subcommands_.push_back(child.name_);
      declare(child, child_app, next + 1);
    }
  }

  void declare(const Flag& flag, CLI::App& app) {
    if (flag.placeholder.empty()) {
      app.add_flag_callback(flag.names, [this, &flag] { note(flag, {}); }, flag.help);
      return;
    }
    const auto store = [this, &flag](const CLI::results_t& given) {
      for (const std::string& text : given) note(flag, text);
      return true;
    };
    CLI::Option& option = *app.add_option(flag.names, CLI::callback_t(store), flag.help);
    option.type_name(flag.placeholder)->default_str(flag.default_text)->required(flag.is_required);
    if (flag.names.starts_with('-')) flag.repeats ? option.take_all() : option.take_last();
  }

  void note(const Flag& flag, std::optional<std::string> value) {
    const std::string& kind = flag.placeholder;
    given_flags_.push_back(&flag);
    given_.push_back({flag.names.substr(0, flag.names.find(',')), std::move(value),
                      kind == "PATH" || kind == "DIR" || kind == "FILE"});
  }

  // Only once it is known that these words are the final ones.
  void store_values() {
    for (size_t i = 0; i < given_.size(); ++i) given_flags_[i]->set(given_[i].value.value_or(""));
    chosen_->given_ = given_;
  }

  // Whether the command has a whole command line to put in place of this one.
  bool recall() {
    std::vector<std::string>& words = chosen_->recalled_words_;
    if (!chosen_->recall_ || !words.empty()) return false;
    const std::optional<Arguments> all = chosen_->recall_(given_);
    if (!all) return false;
    words = subcommands_;
    for (const Argument& argument : *all) {
      if (argument.name.starts_with('-')) words.push_back(argument.name);
      if (argument.value) words.push_back(*argument.value);
    }
    return true;
  }

  // CLI11 never sees these words: it would read flags among them, and split "[a,b]".
  void take_rest(Command& command, CLI::App& app, size_t next) {
    app.footer("After the options: [--] " + command.rest_usage_);
    while (next < words_.size() && words_[next].starts_with('-') && words_[next] != "--") {
      const CLI::Option* option = app.get_option_no_throw(words_[next]);
      next += option != nullptr && option->get_items_expected_min() > 0 ? 2 : 1;
    }
    if (next >= words_.size()) return;
    const auto first = words_.begin() + static_cast<std::ptrdiff_t>(next);
    command.rest_->assign(first + (*first == "--" ? 1 : 0), words_.end());
    words_.resize(next);
  }

  std::string subcommand_names() const {
    std::string names;
    for (const Command& child : chosen_->subcommands_) {
      names += (names.empty() ? ": " : ", ") + child.name_;
    }
    return names;
  }

  [[noreturn]] void refuse(const std::string& reason) const {
    throw InputError(reason + "\nSee `" + path_ + "--help`.");
  }

  Command& root_;
  std::vector<std::string> words_, subcommands_;
  Arguments given_;
  std::vector<const Flag*> given_flags_;
  CLI::App app_;
  Command* chosen_ = nullptr;
  std::string path_;
};

Command* parse(Command& root, std::vector<std::string> words) {
  return Parser(root, std::move(words)).parse();
}

}  // namespace lockstep::cli
