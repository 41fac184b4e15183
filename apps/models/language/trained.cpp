// A trained gpt or llama, which continues text.

#include <algorithm>
#include <cmath>

#include "apps/cli/refuse.h"
#include "apps/data/pictures/config.h"
#include "apps/models/language/folder.h"
#include "apps/models/language/sampling.h"
#include "apps/models/trained.h"
#include "lockstep/kernels/log.h"

namespace lockstep::apps {
namespace {

void check_prompt_options(const PromptOptions& options) {
  if (options.tokens < 0) refuse("--tokens must be 0 or more, not {}", options.tokens);
  if (options.top_k < 0) refuse("--top-k must be 0 or more, not {}", options.top_k);
  if (!std::isfinite(options.temperature) || options.temperature < 0) {
    refuse("--temperature must be 0 or more, not {}", options.temperature);
  }
}

// The model needs a token to start from, so an empty prompt is taken as the end of an earlier text.
std::vector<int32_t> encode_prompt(const LanguageSettings& settings, const std::string& prompt) {
  const LanguageConfig& config = settings.config;
  std::vector<int32_t> tokens = settings.tokenizer->encode(prompt);
  if (tokens.empty() && !settings.end_tokens.empty()) return {settings.end_tokens[0]};
  if (tokens.empty()) tokens = settings.tokenizer->encode("\n");
  if (tokens.empty()) refuse("the tokenizer has no token for any of the prompt");
  for (const int32_t token : tokens) {
    if (token < config.vocabulary) continue;
    refuse("the prompt holds the added token {}, but the model's vocabulary has only {}", token,
           config.vocabulary);
  }
  if (std::ssize(tokens) > config.context) {
    log_notice(fmt::format("the prompt has {} tokens, and the model sees only the last {}",
                           tokens.size(), config.context));
  }
  return tokens;
}

class TrainedLanguageModel : public TrainedModel {
 public:
  explicit TrainedLanguageModel(const std::filesystem::path& folder)
      : settings_(read_language_settings(folder)),
        tokenizer_(settings_.require_tokenizer()),
        model_(open_language_model(settings_)) {}

  nn::Module& module() override { return *model_; }

  void stream(const PromptOptions& options, const TextSink& sink) override {
    check_prompt_options(options);
    TextReader reader(*model_);
    Generator random(options.seed);
    std::vector<int32_t> unread = encode_prompt(settings_, options.prompt);
    for (int64_t count = 0; count < options.tokens; ++count) {
      std::vector<float> logits = reader.read(unread);
      // Some models pad their vocabulary to a round number.
      logits.resize(std::min(std::ssize(logits), static_cast<ptrdiff_t>(tokenizer_.size())));
      unread = {draw_token(logits, options.temperature, options.top_k, random)};
      const std::vector<int32_t>& ends = settings_.end_tokens;
      if (std::find(ends.begin(), ends.end(), unread[0]) != ends.end()) break;
      sink(tokenizer_.decode(unread[0]));
    }
  }

 private:
  const LanguageSettings settings_;
  const Tokenizer& tokenizer_;
  const std::unique_ptr<LanguageModel> model_;
};

}  // namespace

bool holds_language_model(const std::filesystem::path& folder) {
  return holds_adapter(folder) ||
         (std::filesystem::exists(folder / "config.json") && !pictures::holds_config(folder));
}

std::unique_ptr<TrainedModel> load_language_model(const std::filesystem::path& folder) {
  return std::make_unique<TrainedLanguageModel>(folder);
}

}  // namespace lockstep::apps
