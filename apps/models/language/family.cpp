#include "apps/models/language/family.h"

#include "apps/cli/refuse.h"

namespace lockstep::apps {

const FamilyRules& rules_of(LanguageFamily family) {
  return family == LanguageFamily::gpt ? gpt_rules() : llama_rules();
}

// DistributedDataParallel wraps the whole model, and torch.compile that or any part of it.
std::string FamilyRules::own_name(std::string stored) const {
  constexpr std::string_view kCompiled = "_orig_mod.", kWrapped = "module.";
  for (size_t at = 0; (at = stored.find(kCompiled, at)) != stored.npos;)
    stored.erase(at, kCompiled.size());
  for (const std::string_view outer : {kWrapped, prefix}) {
    if (stored.starts_with(outer)) stored.erase(0, outer.size());
  }
  return stored;
}

std::string FamilyRules::full_name(const std::string& own) const {
  return own.starts_with("lm_head") ? own : std::string(prefix) + own;
}

void check_language_config(const LanguageConfig& config) {
  const FamilyRules& rules = rules_of(config.family);
  const auto require = [&](const char* what, int64_t value, int64_t most) {
    if (value >= 1 && value <= most) return;
    refuse("{}'s {} must be from 1 to {}, but is {}", rules.name, what, most, value);
  };
  require("vocabulary", config.vocabulary, 1 << 20);
  require("context", config.context, rules.max_context);
  require("width", config.width, 1 << 14);
  require("number of heads", config.heads, config.width);
  require("number of layers", config.layers, 1 << 10);
  if (!(config.dropout >= 0 && config.dropout < 1)) {
    refuse("{}'s dropout must be at least 0 and below 1, but is {}", rules.name, config.dropout);
  }
  rules.check(config);
  double parameters = 0;
  for (const auto& [name, shape] : rules.main_weights(config))
    parameters += static_cast<double>(shape.numel());
  if (parameters > rules.max_parameters) {
    refuse("these sizes give {} {:.1f} billion parameters, and the limit is {} billion", rules.name,
           parameters / 1e9, rules.max_parameters / 1e9);
  }
}

}  // namespace lockstep::apps
