#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "apps/models/language/model.h"
#include "lockstep/tensor/named_tensors.h"

// Low-rank adapters (LoRA), and the folders in which PEFT keeps them. Bad input throws InputError.
namespace lockstep::apps {

struct Adapter {
  int64_t rank = 8;
  double alpha = 8;
  // Ends of the names of linear layers, such as "q_proj", or "all-linear" for all but the head. By
  // default, PEFT's for the family.
  std::vector<std::string> targets = {};
  double dropout = 0;            // On the adapter's input.
  bool rank_stabilized = false;  // The scale is alpha / sqrt(rank), and not alpha / rank.
  std::filesystem::path base = {};
  NamedTensors weights = {};  // Under PEFT's names. Without any, the adapter is new.
};

bool holds_adapter(const std::filesystem::path& folder);
// `base` is then a folder: the one that the adapter names, or that model's in Hugging Face's cache.
Adapter read_adapter(const std::filesystem::path& folder);

// Freezes the model, and gives each of the targets an adapter. Returns the adapter with its
// targets spelled out, and without its weights.
Adapter add_adapter(LanguageModel& model, Adapter adapter);

// The model's adapter as it is now. `adapter` is what add_adapter returned.
void save_adapter(const std::filesystem::path& folder, const LanguageModel& model,
                  const Adapter& adapter);

// "lora(rank=8, alpha=8, targets=q_proj,v_proj)"
std::string describe(const Adapter& adapter);

}  // namespace lockstep::apps
