#pragma once

#include <optional>
#include <string>
#include <string_view>

// Tokenizer files spell each byte of a token as one visible character, so " the" is "Ġthe".
namespace lockstep::apps {

std::string spell_token(std::string_view bytes);
// Empty if a character stands for no byte.
std::optional<std::string> unspell_token(std::string_view spelling);

}  // namespace lockstep::apps
