#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "apps/models/language/model.h"

namespace lockstep::apps {

using NamedShapes = std::vector<std::pair<std::string, Shape>>;

// All that tasks, folders and adapters must know to tell a gpt from a llama.
struct FamilyRules {
  const char* name;
  std::string_view prefix;  // Of all of Transformers' names but the head's.
  const char* embedding;    // The weight that a tied head shares.
  // GPT-2's files hold linear weights as [in, out], and by custom without the prefix.
  bool has_gpt2_layout;
  std::vector<std::string> lora_targets;  // PEFT's default.
  int64_t max_context;
  double max_parameters;

  // These throw InputError. The first is given only sizes that both families would take.
  void (*check)(const LanguageConfig&);
  LanguageConfig (*from_json)(const nlohmann::json&);

  nlohmann::json (*to_json)(const LanguageConfig&);
  // Its largest weights. A file that has them is about as large as the model.
  NamedShapes (*main_weights)(const LanguageConfig&);
  std::unique_ptr<LanguageModel> (*make)(const LanguageConfig&);

  // Between Transformers' names and the model's. Wrappers' prefixes are dropped too.
  std::string own_name(std::string stored) const;
  std::string full_name(const std::string& own) const;
};

const FamilyRules& gpt_rules();
const FamilyRules& llama_rules();
const FamilyRules& rules_of(LanguageFamily family);

}  // namespace lockstep::apps
