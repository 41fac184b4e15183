#include "apps/commands/train/stored_flags.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "apps/cli/refuse.h"
#include "apps/commands/train/run_folder.h"
#include "apps/data/table/text.h"
#include "apps/data/text/words.h"
#include "lockstep/dist/launch.h"
#include "lockstep/dist/settings.h"
#include "lockstep/kernels/log.h"
#include "lockstep/kernels/os.h"

namespace lockstep::apps {
namespace {

namespace fs = std::filesystem;

constexpr int kStoredFlagsVersion = 1;
constexpr size_t kLargestFlagsFile = 1 << 24;

const cli::Argument* argument_named(const cli::Arguments& arguments, std::string_view name) {
  const auto found = std::find_if(arguments.rbegin(), arguments.rend(),
                                  [&](const cli::Argument& each) { return each.name == name; });
  return found == arguments.rend() ? nullptr : &*found;
}

// A path need not be UTF-8, as JSON's strings are, and is then a list of bytes.
nlohmann::json word_to_json(const std::string& word) {
  if (valid_utf8_length(word) == word.size()) return word;
  return std::vector<uint8_t>(word.begin(), word.end());
}

std::string word_from_json(const nlohmann::json& json) {
  if (!json.is_array()) return json.get<std::string>();
  const auto bytes = json.get<std::vector<uint8_t>>();
  return {bytes.begin(), bytes.end()};
}

// Every system reads them so.
std::string with_slashes(std::string path) {
  std::replace(path.begin(), path.end(), static_cast<char>(fs::path::preferred_separator), '/');
  return path;
}

struct StoredFlags {
  fs::path directory;
  cli::Arguments arguments;
};

StoredFlags read_stored_flags(const fs::path& folder) try {
  const fs::path path = folder / RunFolder::kFlags;
  if (std::error_code absent; !fs::exists(path, absent)) {
    refuse("{} has no {} from which --resume could take the model and the flags: {}",
           folder.string(), RunFolder::kFlags,
           RunFolder::holds_run(folder)
               ? "its run is from a Lockstep that stored none. Repeat the run's command with "
                 "--resume, which stores them"
               : "it holds no run on this machine. Give the model and --data");
  }
  const Bytes file = map_file(path);
  if (file.size() > kLargestFlagsFile) refuse("{} is over the limit of 16 MiB", path.string());
  const auto json = nlohmann::json::parse(file.view());
  if (const auto version = json.at("version").get<int64_t>(); version != kStoredFlagsVersion)
    refuse("{} has format version {}, but this Lockstep reads version {}; use a newer one",
           path.string(), version, kStoredFlagsVersion);
  StoredFlags stored{word_from_json(json.at("directory"))};
  for (const nlohmann::json& flag : json.at("flags")) {
    stored.arguments.push_back({flag.at(0).get<std::string>()});
    if (flag.size() > 1) stored.arguments.back().value = word_from_json(flag.at(1));
  }
  return stored;
} catch (const nlohmann::json::exception& error) {
  refuse("{} is damaged: {}. Repeat the run's command with --resume",
         (folder / RunFolder::kFlags).string(), table::shown(error.what()));
}

}  // namespace

void store_flags(const fs::path& folder, const cli::Arguments& given) {
  std::string flags;
  for (const auto& [name, value, is_path] : given) {
    if (name == "--out" || name == "--resume" || name == "--overwrite" || name == "--join")
      continue;
    auto flag = nlohmann::json::array({name});
    if (value) flag.push_back(word_to_json(is_path ? with_slashes(*value) : *value));
    flags += (flags.empty() ? "\n    " : ",\n    ") + flag.dump();
  }
  std::error_code removed;
  write_file_atomically(
      folder / RunFolder::kFlags,
      fmt::format("{{\n  \"version\": {},\n  \"directory\": {},\n  \"flags\": [{}\n  ]\n}}\n",
                  kStoredFlagsVersion, word_to_json(fs::current_path(removed).string()).dump(),
                  flags));
}

void require_no_foreign_flags(const fs::path& folder) {
  if (std::error_code absent; !fs::is_regular_file(folder / RunFolder::kFlags, absent)) return;
  const Bytes file = map_file(folder / RunFolder::kFlags);
  const auto has = [&](const char* key) { return file.view().find(key) != std::string_view::npos; };
  if (!has("\"version\"") || !has("\"directory\""))
    refuse(
        "{} has a {} that is not from lockstep train, and which a run would replace. Remove it, or "
        "choose another --out",
        folder.string(), RunFolder::kFlags);
}

std::optional<cli::Arguments> recall_flags(const cli::Arguments& given) {
  const cli::Argument* out = argument_named(given, "--out");
  if (!argument_named(given, "--resume") || !out || out->value->empty()) return std::nullopt;
  const StoredFlags stored = read_stored_flags(*out->value);

  const bool ranks_may_differ = dist::under_launcher() || argument_named(given, "--nproc");
  // Of two lengths the shorter wins, so a stored one would hold back a new one.
  const auto is_length = [](const cli::Argument& each) {
    return each.name == "--steps" || (each.name == "--epochs" && each.value != "auto");
  };
  const bool has_new_length = std::any_of(given.begin(), given.end(), is_length);
  cli::Arguments all;
  for (const cli::Argument& argument : stored.arguments) {
    if (ranks_may_differ && (argument.name == "--nproc" || argument.name == "--shares")) continue;
    if (has_new_length && is_length(argument)) continue;
    if (!argument_named(given, argument.name)) all.push_back(argument);
  }
  // If that directory is gone, it may have been moved here with the run.
  std::error_code gone;
  const bool moves =
      fs::is_directory(stored.directory, gone) && !fs::equivalent(stored.directory, ".", gone);
  for (cli::Argument argument : given) {
    if (moves && argument.is_path && !argument.value->empty() && argument.value != "synthetic")
      argument.value = os::absolute(*argument.value).string();
    all.push_back(std::move(argument));
  }
  if (moves) fs::current_path(stored.directory);
  if (dist::read_settings().rank == 0)
    log_notice(fmt::format(
        "Taking the flags from {}{}", (fs::path(*out->value) / RunFolder::kFlags).string(),
        moves ? ", with paths from " + table::shown(stored.directory.string()) : ""));
  return all;
}

}  // namespace lockstep::apps
