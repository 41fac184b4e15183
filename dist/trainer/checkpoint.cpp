#include "lockstep/dist/trainer/checkpoint.h"

#include <fmt/format.h>

#include "lockstep/dist/ddp/replicas.h"
#include "lockstep/dist/elastic.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/trainer/saved_optimizer.h"
#include "lockstep/dist/wire/gather.h"
#include "lockstep/kernels/log.h"
#include "lockstep/kernels/os.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep::dist::detail {
namespace {

constexpr int64_t kCheckpointVersion = 2;
// Raised by any change to the bits that the CPU computes. The first files have none.
constexpr int64_t kCpuArithmetic = 2;
constexpr std::string_view kModelPrefix = "model.", kExtraPrefix = "extra.",
                           kOptimizerPrefix = "optimizer.", kGroupPrefix = "group.",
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

size_t groups_described(std::string_view optimizer) {
  size_t count = 0;
  for (size_t at = 0; (at = optimizer.find("(lr=", at)) != optimizer.npos; ++at) ++count;
  return count;
}

void require_same_run(const Metadata& metadata, const Metadata& definition) {
  std::map<std::string, std::pair<std::string, std::string>> sides;
  for (const auto& [key, value] : metadata) {
    if (key.starts_with(kDefinitionPrefix))
      sides[key.substr(kDefinitionPrefix.size())].first = value;
  }
  for (const auto& [key, value] : definition) sides[key].second = value;
  // A group may be added before the Trainer is built in one run, and after it in the next. Each
  // group's settings are compared again as it is loaded.
  const auto& [saved, live] = sides["optimizer"];
  const bool has_groups = stored_count(metadata, "checkpoint_version") > 1;
  if (has_groups && groups_described(saved) != groups_described(live)) sides.erase("optimizer");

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

void note_other_kernels(const Metadata& metadata, const std::string& live) {
  const auto saved = metadata.find("gpu_kernels");
  if (saved == metadata.end() || saved->second == live) return;
  log_notice(
      fmt::format("this exact run's last bits will differ from an unbroken one's: it was saved on "
                  "a GPU with {}, and goes on with {}",
                  printable(saved->second, 1000), live.empty() ? "the CPU" : live));
}

void note_other_arithmetic(const Metadata& metadata, Device device) {
  const auto saved = metadata.find("cpu_arithmetic");
  const bool is_same = saved != metadata.end() && saved->second == std::to_string(kCpuArithmetic);
  if (is_same || device != Device::cpu) return;
  log_notice(
      "this run's last bits will differ from an unbroken one's: it was saved by a version of "
      "Lockstep whose CPU kernels round otherwise");
}

// The entries whose names have the prefix, without it.
template <class Entries>
void take_prefixed(const Entries& entries, std::string_view prefix, const auto& take) {
  for (const auto& [name, value] : entries) {
    if (name.starts_with(prefix)) take(name.substr(prefix.size()), value);
  }
}

NamedTensors tensors_under(const Safetensors& file, std::string_view prefix) {
  NamedTensors found;
  take_prefixed(file.tensors, prefix, std::bind_front(&NamedTensors::set, &found));
  return found;
}

SavedOptimizer optimizer_in(const Safetensors& file, const Checkpoint& run) {
  SavedOptimizer saved{tensors_under(file, kOptimizerPrefix), {}};
  if (stored_count(file.metadata, "checkpoint_version") == 1) {
    return SavedOptimizer::of_version_1(saved.tensors, file.metadata, run.optimizer,
                                        run.shared.parameters());
  }
  take_prefixed(file.metadata, kGroupPrefix,
                [&](const std::string& name, const auto& text) { saved.groups[name] = text; });
  return saved;
}

// What the other ranks need to know of the file, beside its tensors.
struct Outline {
  uint8_t exists = 0;
  RunPosition position;
  auto fields() {
    return std::tie(exists, position.step, position.batches, position.non_finite_streak);
  }
};

Outline load_on_this_rank(const Checkpoint& run, const Safetensors& file) {
  require_intact(file);
  require_same_run(file.metadata, run.definition);
  run.base.require_same(file.metadata);
  note_other_kernels(file.metadata, run.gpu_kernels);
  const RunPosition position{stored_count(file.metadata, "step"),
                             stored_count(file.metadata, "batches"),
                             stored_count(file.metadata, "non_finite_streak")};
  const NamedTensors weights =
      run.base.completed(tensors_under(file, kModelPrefix), run.shared.model.state_dict());
  const NamedTensors extras = tensors_under(file, kExtraPrefix);
  const std::string differences =
      tensor_differences(weights, run.shared.model.state_dict(), kModelPrefix) +
      tensor_differences(extras, run.shared.extras.state_dict(), kExtraPrefix);
  if (!differences.empty()) {
    const bool lacks_some = weights.size() > run.shared.model.state_dict().size();
    fail<InputError>("it holds other tensors:{}{}", differences,
                     lacks_some ? kAddBeforeResume : "");
  }

  optimizer_in(file, run).load_into(run.optimizer, run.shared.parameters());
  run.shared.model.load_state_dict(weights);
  run.shared.extras.load_state_dict(extras);
  note_other_arithmetic(file.metadata, run.shared.group.device());
  return {true, position};
}

// What `read` gives on rank 0, if there is a file.
Outline read_on_rank_zero(const Checkpoint& run, const std::function<Outline()>& read) {
  Outline outline;
  on_rank_zero(run.shared.group, [&] {
    try {
      std::error_code unreadable;
      if (std::filesystem::exists(run.path, unreadable) || unreadable) outline = read();
    } catch (const InputError& error) {
      fail<InputError>("cannot resume from {}: {}", run.path.string(), error.what());
    }
  });
  return gather_values(run.shared.group, outline).front();
}

Safetensors contents_of(const Checkpoint& run, const RunPosition& position) {
  Safetensors contents;
  contents.metadata = {{"format", "pt"},
                       {"checkpoint_version", std::to_string(kCheckpointVersion)},
                       {"cpu_arithmetic", std::to_string(kCpuArithmetic)},
                       {"step", std::to_string(position.step)},
                       {"batches", std::to_string(position.batches)},
                       {"non_finite_streak", std::to_string(position.non_finite_streak)}};
  const auto add_tensors = [&](std::string_view prefix, const NamedTensors& tensors) {
    for (const auto& [name, value] : tensors)
      contents.tensors.set(std::string(prefix) + name, value);
  };
  const auto add_texts = [&](std::string_view prefix, const Metadata& texts) {
    for (const auto& [key, value] : texts) contents.metadata[std::string(prefix) + key] = value;
  };
  const SavedOptimizer optimizer = SavedOptimizer::of(run.optimizer, run.shared.parameters());
  add_tensors(kModelPrefix, run.base.without(run.shared.model.state_dict()));
  add_tensors(kExtraPrefix, run.shared.extras.state_dict());
  add_tensors(kOptimizerPrefix, optimizer.tensors);
  add_texts(kGroupPrefix, optimizer.groups);
  add_texts(kDefinitionPrefix, run.definition);
  run.base.describe(contents.metadata);
  if (!run.gpu_kernels.empty()) contents.metadata["gpu_kernels"] = run.gpu_kernels;
  contents.metadata["checksum"] = checksum_contents(contents);
  return contents;
}

}  // namespace

void Checkpoint::prepare() const {
  on_rank_zero(shared.group, [this] {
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
  replace_file(shared.group, path, [&](const std::filesystem::path& file) {
    const Safetensors contents = contents_of(*this, position);
    save_safetensors(file, contents.tensors, contents.metadata);
  });
}

std::string Checkpoint::pack(const RunPosition& position) const {
  const Safetensors contents = contents_of(*this, position);
  return serialize_safetensors(contents.tensors, contents.metadata);
}

RunPosition Checkpoint::unpack(std::string_view bytes) const {
  return load_on_this_rank(*this, parse_safetensors(Bytes::copy_of(bytes), "a peer's state"))
      .position;
}

std::optional<RunPosition> Checkpoint::read() const {
  const Outline outline =
      read_on_rank_zero(*this, [this] { return load_on_this_rank(*this, load_safetensors(path)); });
  if (!outline.exists) return std::nullopt;
  broadcast_state(unless_frozen_alike(shared.model.state_dict(), shared.group), shared.group);
  broadcast_state(shared.extras.state_dict(), shared.group);
  broadcast_optimizer(optimizer, shared.group);
  return outline.position;
}

int64_t Checkpoint::read_step() const {
  const auto read = [this] {
    const Safetensors file = load_safetensors(path);
    require_intact(file);
    return Outline{true, {stored_count(file.metadata, "step")}};
  };
  return read_on_rank_zero(*this, read).position.step;
}

}  // namespace lockstep::dist::detail
