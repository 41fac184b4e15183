#include "apps/commands/train/trained_reading.h"

#include "apps/commands/train/run_folder.h"
#include "lockstep/tensor/safetensors.h"

namespace lockstep::apps {
namespace {

constexpr char kReadingKey[] = "rules of reading";

int rules_of_checkpoint(const std::filesystem::path& path) try {
  const bool names_rules =
      load_safetensors(path).metadata.contains(std::string("run.") + kReadingKey);
  return names_rules ? Reading::kLatestRules : 1;
} catch (const InputError&) {
  return Reading::kLatestRules;  // There is none, or Trainer will say what is wrong with it.
}

}  // namespace

TaskOptions as_trained(const TrainFlags& flags, const dist::ProcessGroup& group) {
  TaskOptions options = flags.task;
  if (!flags.resume) return options;
  // Only rank 0 need see the folder.
  const Tensor rules = tensor<int64_t>(
      {group.rank() == 0 ? rules_of_checkpoint(flags.out / RunFolder::kCheckpoint) : 0});
  group.all_reduce(rules, dist::ReduceOp::max);
  options.reading.rules = rules.item<int>();
  return options;
}

void define_reading(const Reading& reading, dist::TrainerOptions& options) {
  if (!reading.has_first_rules()) options.definition[kReadingKey] = std::to_string(reading.rules);
}

}  // namespace lockstep::apps
