// A trained gpt, which continues text.

#include <cmath>

#include "apps/cli/refuse.h"
#include "apps/data/pictures/config.h"
#include "apps/models/gpt/folder.h"
#include "apps/models/gpt/sampling.h"
#include "apps/models/gpt/weights.h"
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
std::vector<int32_t> encode_prompt(const GptSettings& settings, const std::string& prompt) {
  if (prompt.empty() && settings.end_token) return {static_cast<int32_t>(*settings.end_token)};
  std::vector<int32_t> tokens = settings.tokenizer->encode(prompt.empty() ? "\n" : prompt);
  if (std::ssize(tokens) > settings.config.context) {
    log_notice(fmt::format("the prompt has {} tokens, and the model sees only the last {}",
                           tokens.size(), settings.config.context));
  }
  return tokens;
}

class TrainedGpt : public TrainedModel {
 public:
  explicit TrainedGpt(const std::filesystem::path& folder)
      : settings_(read_gpt_settings(folder)),
        tokenizer_(settings_.require_tokenizer(folder)),
        model_(load_gpt(settings_.config, folder)) {}

  nn::Module& module() override { return *model_; }

  void stream(const PromptOptions& options, const TextSink& sink) override {
    check_prompt_options(options);
    GptReader reader(*model_);
    Generator random(options.seed);
    std::vector<int32_t> unread = encode_prompt(settings_, options.prompt);
    for (int64_t count = 0; count < options.tokens; ++count) {
      std::vector<float> logits = reader.read(unread);
      logits.resize(tokenizer_.size());  // Some models pad their vocabulary to a round number.
      unread = {draw_token(logits, options.temperature, options.top_k, random)};
      if (unread[0] == settings_.end_token) break;
      sink(tokenizer_.decode(unread[0]));
    }
  }

 private:
  const GptSettings settings_;
  const Tokenizer& tokenizer_;
  const std::unique_ptr<Gpt> model_;
};

}  // namespace

bool holds_language_model(const std::filesystem::path& folder) {
  return std::filesystem::exists(folder / "config.json") && !pictures::holds_config(folder);
}

std::unique_ptr<TrainedModel> load_language_model(const std::filesystem::path& folder) {
  return std::make_unique<TrainedGpt>(folder);
}

}  // namespace lockstep::apps
