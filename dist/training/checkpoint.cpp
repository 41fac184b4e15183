#include "lockstep/dist/training/checkpoint.h"

#include "lockstep/dist/detail/text.h"
#include "lockstep/dist/training/replicas.h"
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

}  // namespace

void write_checkpoint(const std::filesystem::path& path, const nn::Module& model,
                      nn::Optimizer& optimizer, const Metadata& definition,
                      const RunPosition& position) {
  Safetensors contents;
  for (const auto& [name, value] : model.state_dict()) {
    contents.tensors.set(std::string(kModelPrefix) + name, value);
  }
  for (const auto& [name, value] : optimizer.state_dict()) {
    contents.tensors.set(std::string(kOptimizerPrefix) + name, value);
  }
  contents.metadata = {{"format", "pt"},
                       {"checkpoint_version", std::to_string(kCheckpointVersion)},
                       {"step", std::to_string(position.step)},
                       {"batches", std::to_string(position.batches)},
                       {"non_finite_streak", std::to_string(position.non_finite_streak)}};
  for (const auto& [key, value] : definition) {
    contents.metadata[std::string(kDefinitionPrefix) + key] = value;
  }
  contents.metadata["checksum"] = checksum_contents(contents);
  save_safetensors(path, contents.tensors, contents.metadata);
}

RunPosition read_checkpoint(const std::filesystem::path& path, nn::Module& model,
                            nn::Optimizer& optimizer, const Metadata& definition) {
  try {
    const Safetensors contents = load_safetensors(path);
    require_intact(contents);
    require_same_run(contents.metadata, definition);
    const RunPosition position{stored_count(contents.metadata, "step"),
                               stored_count(contents.metadata, "batches"),
                               stored_count(contents.metadata, "non_finite_streak")};
    const NamedTensors weights = saved_state(contents.tensors, kModelPrefix, model.state_dict());
    optimizer.load_state_dict(
        saved_state(contents.tensors, kOptimizerPrefix, optimizer.state_dict()));
    model.load_state_dict(weights);
    return position;
  } catch (const InputError& error) {
    fail<InputError>("cannot resume from {}: {}", path.string(), error.what());
  }
}

}  // namespace lockstep::dist::detail
