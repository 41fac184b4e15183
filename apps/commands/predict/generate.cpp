#include "apps/commands/predict/generate.h"

#include <cmath>
#include <cstdio>
#include <cstring>

#include "apps/cli/refuse.h"
#include "apps/data/text/words.h"
#include "apps/models/gpt/folder.h"
#include "apps/models/gpt/sampling.h"
#include "apps/models/gpt/weights.h"
#include "lockstep/kernels/log.h"
#include "lockstep/kernels/os.h"

namespace lockstep::apps {
namespace {

// Prints bytes as valid UTF-8. A token may end inside a character, and a model may emit anything:
// bad bytes become U+FFFD, and so do control characters on a terminal, which would obey them.
class TextPrinter {
 public:
  void print(std::string_view bytes, bool last = false) {
    held_ += bytes;
    std::string_view rest = held_;
    std::string shown;
    while (true) {
      const size_t valid = valid_utf8_length(rest);
      for (const char letter : rest.substr(0, valid)) show(letter, shown);
      rest.remove_prefix(valid);
      if (rest.empty() || (!last && rest.size() < kLongestCharacter)) break;
      shown += kReplacement;
      rest.remove_prefix(1);
    }
    held_.erase(0, held_.size() - rest.size());
    if (std::fwrite(shown.data(), 1, shown.size(), stdout) != shown.size() || std::fflush(stdout)) {
      refuse<Error>("could not write to standard output: {}", std::strerror(errno));
    }
  }

 private:
  static constexpr size_t kLongestCharacter = 4;
  static constexpr char kReplacement[] = "\xEF\xBF\xBD";

  void show(char letter, std::string& shown) const {
    const bool is_control =
        static_cast<unsigned char>(letter) < ' ' && letter != '\n' && letter != '\t';
    shown += on_terminal_ && is_control ? kReplacement : std::string_view(&letter, 1);
  }

  const bool on_terminal_ = os::terminal_columns(stdout).has_value();
  std::string held_;
};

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

}  // namespace

bool holds_gpt(const std::filesystem::path& folder) {
  return std::filesystem::exists(folder / "config.json");
}

void continue_text(const std::filesystem::path& folder, const PromptOptions& options) {
  check_prompt_options(options);
  const GptSettings settings = read_gpt_settings(folder);
  const Tokenizer& tokenizer = settings.require_tokenizer(folder);
  const std::unique_ptr<Gpt> model = load_gpt(settings.config, folder);
  model->to(options.device);
  model->eval();

  GptReader reader(*model);
  Generator random(options.seed);
  TextPrinter printer;
  std::vector<int32_t> unread = encode_prompt(settings, options.prompt);
  printer.print(options.prompt);
  for (int64_t count = 0; count < options.tokens; ++count) {
    std::vector<float> logits = reader.read(unread);
    logits.resize(tokenizer.size());  // Some models pad their vocabulary to a round number.
    unread = {draw_token(logits, options.temperature, options.top_k, random)};
    if (unread[0] == settings.end_token) break;
    printer.print(tokenizer.decode(unread[0]));
  }
  printer.print("\n", /*last=*/true);
}

}  // namespace lockstep::apps
