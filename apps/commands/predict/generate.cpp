#include "apps/commands/predict/generate.h"

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "apps/cli/refuse.h"
#include "apps/data/text/words.h"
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

}  // namespace

void continue_text(TrainedModel& model, const PromptOptions& options) {
  TextPrinter printer;
  printer.print(options.prompt);
  model.stream(options, [&](std::string_view bytes) { printer.print(bytes); });
  printer.print("\n", /*last=*/true);
}

}  // namespace lockstep::apps
