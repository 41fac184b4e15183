#include "apps/data/text/words.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <memory>

#include "apps/cli/refuse.h"

namespace lockstep::apps {
namespace {

// Unicode's White_Space. PCRE2's \s also takes U+180E, which Hugging Face's does not.
#define LOCKSTEP_SPACE R"(\t-\r\x{85}\p{Z})"
constexpr char kWordPattern[] = R"('(?:[stmd]|re|ve|ll)| ?\p{L}++| ?\p{N}++)"
                                "| ?[^" LOCKSTEP_SPACE R"(\p{L}\p{N}]++)"
                                "|[" LOCKSTEP_SPACE "]+(?![^" LOCKSTEP_SPACE
                                "])"
                                "|[" LOCKSTEP_SPACE "]";
#undef LOCKSTEP_SPACE

const pcre2_code* compiled_word_pattern() {
  using Code = std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)>;
  static const Code code = [] {
    int error = 0;
    PCRE2_SIZE offset = 0;
    Code compiled(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(kWordPattern), PCRE2_ZERO_TERMINATED,
                                PCRE2_UTF | PCRE2_ANCHORED, &error, &offset, nullptr),
                  pcre2_code_free);
    if (!compiled)
      refuse<Error>("the tokenizer needs a PCRE2 built with Unicode support (error {})", error);
    pcre2_jit_compile(compiled.get(), PCRE2_JIT_COMPLETE);  // Without it, matching is only slower.
    return compiled;
  }();
  return code.get();
}

class WordMatcher {
 public:
  // PCRE2 stops looking at the first bad byte.
  size_t valid_length(std::string_view text) {
    const int result = match(text, 0);
    const bool invalid = result <= PCRE2_ERROR_UTF8_ERR1 && result >= PCRE2_ERROR_UTF8_ERR21;
    return invalid ? pcre2_get_startchar(found_.get()) : text.size();
  }

  size_t first_word_length(std::string_view valid_text) {
    size_t limit = std::min(valid_text.size(), kMaxWordBytes);
    while (limit < valid_text.size() && (valid_text[limit] & 0xC0) == 0x80) --limit;
    const int result = match(valid_text.substr(0, limit), PCRE2_NO_UTF_CHECK);
    if (result < 0) refuse<Error>("could not split the text into words (PCRE2 error {})", result);
    return pcre2_get_ovector_pointer(found_.get())[1];
  }

 private:
  int match(std::string_view text, uint32_t options) {
    return pcre2_match(compiled_word_pattern(), reinterpret_cast<PCRE2_SPTR>(text.data()),
                       text.size(), 0, options, found_.get(), nullptr);
  }

  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> found_{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
};

}  // namespace

void split_words(std::string_view text, const std::function<void(std::string_view)>& take) {
  WordMatcher matcher;
  size_t valid = 0;
  while (!text.empty()) {
    if (valid == 0) valid = matcher.valid_length(text);
    const size_t length = valid == 0 ? 1 : matcher.first_word_length(text.substr(0, valid));
    take(text.substr(0, length));
    text.remove_prefix(length);
    valid -= std::min(valid, length);
  }
}

size_t valid_utf8_length(std::string_view text) {
  return text.empty() ? 0 : WordMatcher().valid_length(text);
}

}  // namespace lockstep::apps
