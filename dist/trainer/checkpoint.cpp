#include "lockstep/dist/trainer/checkpoint.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <sstream>

#include "lockstep/dist/ddp/replicas.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/wire/gather.h"
#include "lockstep/kernels/os.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep::dist::detail {
namespace {

constexpr int64_t kCheckpointVersion = 1;
constexpr std::string_view kModelPrefix = "model.", kOptimizerPrefix = "optimizer.",
                           kDefinitionPrefix = "run.";

uint32_t checksum_text(std::string text, uint32_t crc) {
  text += '\n';
  return checksum(from_blob(text.data(), {static_cast<int64_t>(text.size())}, DType::u8), crc);
}

// Covers what the file means, not how it is laid out: names are taken in order.
std::string checksum_contents(const Safetensors& contents) {
  uint32_t crc = 0;
  for (const auto& [key, value] : contents.metadata) {
    if (key != "checksum") crc = checksum_text(fmt::format("{}={}", key, value), crc);
  }
  const std::map<std::string, Tensor> sorted(contents.tensors.begin(), contents.tensors.end());
  for (const auto& [name, value] : sorted) {
    crc = checksum(value, checksum_text(fmt::format("{}={}", name, raw::describe(value)), crc));
  }
  return fmt::format("crc32:{:08x}", crc);
}

int64_t stored_count(const Metadata& metadata, const std::string& key) {
  const auto entry = metadata.find(key);
  if (entry == metadata.end()) fail<InputError>("it is no checkpoint: it has no '{}'", key);
  const int64_t count = parse_integer(entry->second).value_or(-1);
  if (count < 0)
    fail<InputError>("it is damaged: its '{}' is '{}', not a count", key, printable(entry->second));
  return count;
}

void require_intact(const Safetensors& contents) {
  const int64_t version = stored_count(contents.metadata, "checkpoint_version");
  if (version > kCheckpointVersion) {
    fail<InputError>("it has format version {}, and this Lockstep reads up to {}: use a newer one",
                     version, kCheckpointVersion);
  }
  const auto stored = contents.metadata.find("checksum");
  const std::string actual = checksum_contents(contents);
  if (stored == contents.metadata.end() || stored->second != actual) {
    fail<InputError>("it is damaged: its checksum is {}, but its contents give {}",
                     stored == contents.metadata.end() ? "missing" : printable(stored->second),
                     actual);
  }
}

void require_same_run(const Metadata& metadata, const Metadata& definition) {
  std::map<std::string, std::pair<std::string, std::string>> sides;
  for (const auto& [key, value] : metadata) {
    if (key.starts_with(kDefinitionPrefix))
      sides[key.substr(kDefinitionPrefix.size())].first = value;
  }
  for (const auto& [key, value] : definition) sides[key].second = value;

  const auto shown = [](const std::string& value) {
    return value.empty() ? "not set" : printable(value, 1000);
  };
  std::string differences;
  for (const auto& [key, values] : sides) {
    if (values.first == values.second) continue;
    differences +=
        fmt::format("\n  {} was {}, and is now {}", key, shown(values.first), shown(values.second));
  }
  if (!differences.empty()) {
    fail<InputError>("it belongs to another run:{}\nGo back to those settings, or start a new run",
                     differences);
  }
}

// The saved values for exactly the tensors of `live`.
NamedTensors saved_state(const NamedTensors& file, std::string_view prefix,
                         const NamedTensors& live) {
  NamedTensors saved;
  std::string differences;
  for (const auto& [stored_name, value] : file) {
    if (!stored_name.starts_with(prefix)) continue;
    const std::string name = stored_name.substr(prefix.size());
    const Tensor* wanted = live.find(name);
    if (wanted == nullptr || wanted->shape() != value.shape() || wanted->dtype() != value.dtype()) {
      differences += fmt::format("\n  {} was {}, and is now {}", stored_name, raw::describe(value),
                                 wanted == nullptr ? "absent" : raw::describe(*wanted));
    }
    saved.set(name, value);
  }
  for (const auto& [name, value] : live) {
    if (saved.contains(name)) continue;
    differences +=
        fmt::format("\n  {}{} was absent, and is now {}", prefix, name, raw::describe(value));
  }
  if (!differences.empty()) fail<InputError>("it holds other tensors:{}", differences);
  return saved;
}

RunPosition stored_position(const Metadata& metadata) {
  return {stored_count(metadata, "step"), stored_count(metadata, "batches"),
          stored_count(metadata, "non_finite_streak")};
}

// The schedule's factor, and then each group's own rate.
std::vector<double> rates_of(const nn::Optimizer& optimizer) {
  std::vector<double> rates{optimizer.lr_factor()};
  for (size_t i = 0; i < optimizer.group_count(); ++i) rates.push_back(optimizer.base_lr(i));
  return rates;
}

std::vector<double> stored_rates(const Metadata& metadata, const nn::Optimizer& optimizer) {
  std::vector<double> rates = rates_of(optimizer);
  const auto entry = metadata.find("rates");
  if (entry == metadata.end()) return rates;
  std::istringstream text(entry->second);
  text.imbue(std::locale::classic());
  for (double& rate : rates) {
    if (text >> rate && rate >= 0 && std::isfinite(static_cast<float>(rate))) continue;
    fail<InputError>("its 'rates' are '{}', but the optimizer needs a factor and {} more",
                     printable(entry->second), optimizer.group_count());
  }
  return rates;
}

// What the other ranks need to know of the file, beside its tensors.
struct Outline {
  uint8_t exists = 0;
  RunPosition position;
  std::vector<double> rates;
  std::vector<uint64_t> with_state;  // Positions among the optimizer's parameters.
  auto fields() {
    return std::tie(exists, position.step, position.batches, position.non_finite_streak, rates,
                    with_state);
  }
};

Outline outline_of(const Safetensors& file, const nn::Optimizer& optimizer) {
  Outline outline{true, stored_position(file.metadata), stored_rates(file.metadata, optimizer)};
  for (size_t i = 0; i < optimizer.parameters().size(); ++i) {
    const std::string prefix = fmt::format("{}{}.", kOptimizerPrefix, i);
    if (file.tensors.contains(prefix + "momentum") || file.tensors.contains(prefix + "exp_avg"))
      outline.with_state.push_back(i);
  }
  return outline;
}

// A frozen parameter has no state, but the run may have trained it earlier or be about to thaw it.
void make_room_for_moments(nn::Optimizer& optimizer, const Outline& outline) {
  std::vector<Tensor> thawed;
  for (const uint64_t i : outline.with_state) {
    const Tensor& parameter = optimizer.parameters().at(i);
    if (!parameter.requires_grad()) thawed.push_back(parameter.requires_grad_());
  }
  optimizer.state_dict();
  for (const Tensor& parameter : thawed) parameter.requires_grad_(false);
}

Outline load_on_this_rank(const Checkpoint& run) {
  const Safetensors contents = load_safetensors(run.path);
  require_intact(contents);
  require_same_run(contents.metadata, run.definition);
  Outline outline = outline_of(contents, run.optimizer);
  const NamedTensors weights = saved_state(contents.tensors, kModelPrefix, run.model.state_dict());
  make_room_for_moments(run.optimizer, outline);
  run.optimizer.load_state_dict(
      saved_state(contents.tensors, kOptimizerPrefix, run.optimizer.state_dict()));
  run.model.load_state_dict(weights);
  return outline;
}

Safetensors contents_of(const Checkpoint& run, const RunPosition& position) {
  Safetensors contents;
  for (const auto& [name, value] : run.model.state_dict()) {
    contents.tensors.set(std::string(kModelPrefix) + name, value);
  }
  for (const auto& [name, value] : run.optimizer.state_dict()) {
    contents.tensors.set(std::string(kOptimizerPrefix) + name, value);
  }
  contents.metadata = {{"format", "pt"},
                       {"checkpoint_version", std::to_string(kCheckpointVersion)},
                       {"step", std::to_string(position.step)},
                       {"batches", std::to_string(position.batches)},
                       {"non_finite_streak", std::to_string(position.non_finite_streak)},
                       {"rates", fmt::format("{}", fmt::join(rates_of(run.optimizer), " "))}};
  for (const auto& [key, value] : run.definition) {
    contents.metadata[std::string(kDefinitionPrefix) + key] = value;
  }
  contents.metadata["checksum"] = checksum_contents(contents);
  return contents;
}

}  // namespace

void Checkpoint::prepare() const {
  on_rank_zero(group, [this] {
    const std::filesystem::path folder = path.has_parent_path() ? path.parent_path() : ".";
    std::error_code error, absent;
    std::filesystem::create_directories(folder, error);
    if (!error) error = os::check_writable(folder);
    if (std::filesystem::is_directory(path, absent))
      error = std::make_error_code(std::errc::is_a_directory);
    if (error)
      fail<InputError>("checkpoints cannot be saved as {}: {}", path.string(), error.message());
  });
}

void Checkpoint::write(const RunPosition& position) const {
  on_rank_zero(group, [&] {
    const Safetensors contents = contents_of(*this, position);
    save_safetensors(path, contents.tensors, contents.metadata);
  });
}

std::optional<RunPosition> Checkpoint::read() const {
  Outline outline;
  on_rank_zero(group, [&] {
    std::error_code unreadable;
    if (!std::filesystem::exists(path, unreadable) && !unreadable) return;
    try {
      outline = load_on_this_rank(*this);
    } catch (const InputError& error) {
      fail<InputError>("cannot resume from {}: {}", path.string(), error.what());
    }
  });
  outline = gather_values(group, outline).front();
  if (!outline.exists) return std::nullopt;

  optimizer.set_lr_factor(outline.rates[0]);
  for (size_t i = 1; i < outline.rates.size(); ++i) optimizer.set_lr(outline.rates[i], i - 1);
  make_room_for_moments(optimizer, outline);
  broadcast_state(model.state_dict(), group);
  broadcast_state(optimizer.state_dict(), group);
  return outline.position;
}

}  // namespace lockstep::dist::detail
