#include "apps/data/text/settings_file.h"

#include <algorithm>

#include "apps/cli/refuse.h"

namespace lockstep::apps {
namespace {

using nlohmann::json;

constexpr size_t kMaxSettingsBytes = 64 << 20;
constexpr int kMaxSettingsDepth = 64;

void require_shallow(const json& value, int depth) {
  if (!value.is_structured()) return;
  if (depth == kMaxSettingsDepth) refuse("it is nested more than {} deep", kMaxSettingsDepth);
  for (const json& inner : value) require_shallow(inner, depth + 1);
}

}  // namespace

Bytes settings_bytes(const std::filesystem::path& file) {
  const Bytes bytes = map_file(file);
  if (bytes.size() > kMaxSettingsBytes)
    refuse("{}: it is over {} MiB", file.string(), kMaxSettingsBytes >> 20);
  return Bytes::copy_of(bytes.view());
}

void read_settings_file(const std::filesystem::path& file,
                        const std::function<void(std::string_view)>& read) {
  const Bytes bytes = settings_bytes(file);
  try {
    read(bytes.view());
  } catch (const json::exception& error) {
    refuse("{}: {}", file.string(), json_complaint(error));
  } catch (const Error& error) {
    refuse("{}: {}", file.string(), error.what());
  }
}

void read_settings_object(const std::filesystem::path& file,
                          const std::function<void(const json&)>& read) {
  read_settings_file(file, [&](std::string_view text) {
    const json object = json::parse(text);
    if (!object.is_object()) refuse("expected a JSON object, but found {}", object.type_name());
    read(object);
  });
}

Bytes settings_text(const json& object, int indent) {
  require_shallow(object, 0);
  return Bytes::copy_of(object.dump(indent, ' ', false, json::error_handler_t::replace) + "\n");
}

const json& setting(const json& object, const char* key) {
  static const json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

std::string show_setting(const json& value) {
  return value.is_structured() ? fmt::format("an {}", value.type_name())
                               : value.dump(-1, ' ', /*ensure_ascii=*/true).substr(0, 160);
}

void require_setting(const json& object, const char* key, const std::vector<json>& supported) {
  const json& value = setting(object, key);
  if (value.is_null() || std::count(supported.begin(), supported.end(), value) > 0) return;
  std::string choices;
  for (const json& choice : supported) choices += (choices.empty() ? "" : " or ") + choice.dump();
  refuse("{} is {}, but Lockstep supports only {}", key, show_setting(value), choices);
}

int64_t whole_setting(const json& object, const char* key, int64_t fallback) {
  const json& value = setting(object, key);
  if (value.is_null()) return fallback;
  if (!value.is_number_integer()) refuse("{} is {}, not a whole number", key, show_setting(value));
  return value.get<int64_t>();
}

double positive_setting(const json& object, const char* key, double fallback) {
  const json& value = setting(object, key);
  const double number = value.is_null() ? fallback : value.is_number() ? value.get<double>() : 0;
  if (number > 0 && number < 1e30) return number;
  refuse("{} must be a number above 0, but is {}", key, show_setting(value));
}

bool switch_setting(const json& object, const char* key, bool fallback) {
  require_setting(object, key, {false, true});
  return setting(object, key).is_null() ? fallback : setting(object, key) == true;
}

std::string_view json_complaint(const json::exception& error) {
  const std::string_view message = error.what();
  return message.substr(message.find(' ') + 1, 300);
}

}  // namespace lockstep::apps
