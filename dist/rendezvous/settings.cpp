#include "lockstep/dist/settings.h"

#include <algorithm>
#include <locale>
#include <span>
#include <sstream>

#include "lockstep/dist/os/text.h"
#include "lockstep/dist/rendezvous/variables.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist {
namespace {

using detail::SettingValue;

constexpr const char* kBackendNames[] = {"auto", "tcp", "shm", "nccl", "mpi"};
constexpr const char* kAlgorithmNames[] = {"auto", "ring", "halving-doubling", "direct", "bcube"};
constexpr const char* kProgressNames[] = {"auto", "thread", "caller"};
constexpr const char* kDeviceNames[] = {"auto", "cpu", "cuda"};

constexpr double kMostSeconds = 1e9;
constexpr double kShortestTimeout = 0.5;  // Five heartbeats.
constexpr size_t kLongestToken = 1024;

// The program's option, else the variable, else the default. It is listed in the entries.
SettingValue pick_setting(Settings& settings, const std::string& name, const std::string& option,
                          const char* variable, const std::string& fallback) {
  const SettingValue picked =
      !option.empty()
          ? SettingValue{option, "options." + name}
          : SettingValue::variable(variable).value_or(SettingValue{fallback, "default"});
  settings.entries.push_back({name, picked.text.empty() ? "none" : picked.text, picked.source});
  return picked;
}

int index_among(const SettingValue& picked, std::span<const char* const> names) {
  const auto found = std::find(names.begin(), names.end(), picked.text);
  if (found != names.end()) return static_cast<int>(found - names.begin());
  std::string choices = "one of";
  for (const char* name : names) choices += fmt::format("{} {}", name == names[0] ? "" : ",", name);
  picked.refuse(choices);
}

template <class Number>
std::string option_text(const std::optional<Number>& option) {
  return option ? fmt::format("{}", *option) : "";
}

std::vector<int> parse_device_list(const SettingValue& picked) {
  std::vector<int> devices;
  for (const std::string& item : detail::split_at_commas(picked.text)) {
    const auto index = detail::parse_integer(item);
    if (!index || *index < 0 || *index > 1023) picked.refuse("GPU numbers, such as 1,2");
    devices.push_back(static_cast<int>(*index));
  }
  return devices;
}

void read_hardware(const Options& options, Settings& settings) {
  const int device = index_among(
      pick_setting(settings, "device", options.device, "LOCKSTEP_DEVICE", "auto"), kDeviceNames);
  if (device > 0) settings.device = device == 1 ? Device::cpu : Device::cuda;

  std::string listed;
  for (int index : options.devices) listed += fmt::format("{}{}", listed.empty() ? "" : ",", index);
  const SettingValue devices =
      pick_setting(settings, "devices", listed, "LOCKSTEP_DEVICES", "auto");
  if (devices.text != "auto") settings.devices = parse_device_list(devices);

  const SettingValue threads =
      pick_setting(settings, "threads", option_text(options.threads), "LOCKSTEP_THREADS", "auto");
  if (threads.text != "auto") settings.threads = threads.integer(1, 1024);
}

void read_communication(const Options& options, Settings& settings) {
  SettingValue backend =
      pick_setting(settings, "backend", options.backend, "LOCKSTEP_BACKEND", "auto");
  if (backend.text == "gloo") backend.text = "tcp";
  settings.backend = static_cast<Backend>(index_among(backend, kBackendNames));
  settings.algorithm = static_cast<Algorithm>(index_among(
      pick_setting(settings, "algorithm", options.algorithm, "LOCKSTEP_ALGORITHM", "auto"),
      kAlgorithmNames));
  settings.progress = static_cast<Progress>(index_among(
      pick_setting(settings, "progress", "", "LOCKSTEP_PROGRESS", "auto"), kProgressNames));
  const SettingValue bucket = pick_setting(settings, "bucket_mb", "", "LOCKSTEP_BUCKET_MB", "auto");
  if (bucket.text != "auto") settings.bucket_mb = bucket.number(0, 1 << 20);
}

void read_rendezvous(const Options& options, Settings& settings) {
  SettingValue method =
      pick_setting(settings, "init_method", options.init_method, "LOCKSTEP_INIT_METHOD", "env://");
  if (!method.text.starts_with("file://")) method.text = detail::unwrapped(method.text);
  if (method.text != "env://" && !detail::parse_init_method(method.text)) {
    method.refuse("env://, tcp://HOST:PORT (with an IPv6 host in brackets) or file://PATH");
  }
  settings.init_method = method.text;
  for (const char* name : {"MASTER_ADDR", "MASTER_PORT"}) {
    if (const auto value = SettingValue::variable(name)) {
      settings.entries.push_back(
          {name == std::string_view("MASTER_ADDR") ? "master address" : "master port", value->text,
           name});
    }
  }

  const SettingValue token = pick_setting(settings, "token", options.token, "LOCKSTEP_TOKEN", "");
  if (!token.text.empty()) settings.entries.back().value = "(hidden)";
  if (token.text.size() > kLongestToken) {
    fail<InputError>("{} has {} bytes, but a token may have {} at most", token.source,
                     token.text.size(), kLongestToken);
  }
  settings.token = token.text;
}

void read_limits(const Options& options, Settings& settings) {
  const auto pick = [&](const char* name, std::optional<double> option, const char* variable,
                        double fallback) {
    return pick_setting(settings, name, option_text(option), variable, fmt::format("{}", fallback));
  };
  const SettingValue timeout =
      pick("timeout", options.timeout, "LOCKSTEP_TIMEOUT", settings.timeout);
  settings.timeout = timeout.number(0, kMostSeconds);
  if (settings.timeout > 0 && settings.timeout < kShortestTimeout) {
    timeout.refuse(fmt::format("at least {} seconds, or 0 for no limit", kShortestTimeout));
  }
  settings.rendezvous_timeout =
      pick("rendezvous_timeout", {}, "LOCKSTEP_RENDEZVOUS_TIMEOUT", settings.rendezvous_timeout)
          .number(0, kMostSeconds);
  // Whoever debugs a rank, or expects long silences, keeps the others waiting too.
  const double wait_limit =
      settings.timeout == 0 ? 0 : std::max(settings.wait_limit, settings.timeout);
  settings.wait_limit =
      pick("wait_limit", {}, "LOCKSTEP_WAIT_LIMIT", wait_limit).number(0, kMostSeconds);
}

}  // namespace

std::optional<SettingValue> SettingValue::variable(const char* name) {
  std::string text = environment(name);
  return text.empty() ? std::nullopt : std::optional(SettingValue{std::move(text), name});
}

int SettingValue::integer(int least, int most) const {
  const auto value = parse_integer(text);
  if (!value || *value < least || *value > most) {
    refuse(fmt::format("a whole number from {} to {}", least, most));
  }
  return static_cast<int>(*value);
}

double SettingValue::number(double least, double most) const {
  std::istringstream stream(text);
  stream.imbue(std::locale::classic());
  double value = 0;
  if (!(stream >> value) || !stream.eof() || value < least || value > most) {
    refuse(fmt::format("a number from {:g} to {:g}", least, most));
  }
  return value;
}

std::string SettingValue::to_string() const {
  return fmt::format("{}={}", source, printable(text));
}

void SettingValue::refuse(const std::string& expected) const {
  fail<InputError>("{} is not valid: it must be {}", to_string(), expected);
}

const char* to_string(Backend backend) { return kBackendNames[static_cast<int>(backend)]; }
const char* to_string(Algorithm algorithm) { return kAlgorithmNames[static_cast<int>(algorithm)]; }
const char* to_string(Progress progress) { return kProgressNames[static_cast<int>(progress)]; }

Settings read_settings(const Options& options) {
  Settings settings;
  detail::read_identity(options, settings);
  read_hardware(options, settings);
  read_communication(options, settings);
  read_rendezvous(options, settings);
  read_limits(options, settings);
  settings.trace_dir = pick_setting(settings, "trace", "", "LOCKSTEP_TRACE", "").text;
  detail::read_elasticity(settings);
  return settings;
}

}  // namespace lockstep::dist
