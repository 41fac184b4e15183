#pragma once

#include <functional>
#include <string_view>

namespace lockstep::apps {

// The longest word. A longer one is cut, so that encoding needs little memory whatever the text.
inline constexpr size_t kMaxWordBytes = 1 << 20;

// Cuts text where GPT-2 does before merging bytes: into contractions, white space, and runs of
// letters, of digits or of anything else, each with the space before it. A byte that is not part of
// valid UTF-8 is a word by itself. The words, joined, are the text.
void split_words(std::string_view text, const std::function<void(std::string_view)>& take);

// How much of the text, from its start, is valid UTF-8.
size_t valid_utf8_length(std::string_view text);

}  // namespace lockstep::apps
