#include "apps/data/text/spelling.h"

#include <array>
#include <unordered_map>

namespace lockstep::apps {
namespace {

// In UTF-8. Visible Latin-1 characters stand for themselves, and the rest count up from U+0100.
const std::array<std::string, 256>& byte_spellings() {
  static const auto spellings = [] {
    std::array<std::string, 256> made;
    int spare = 0x100;
    for (int byte = 0; byte < 256; ++byte) {
      const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      const int code = visible ? byte : spare++;
      if (code >= 0x80) made[byte] += static_cast<char>(0xC0 | code >> 6);
      made[byte] += static_cast<char>(code < 0x80 ? code : 0x80 | (code & 0x3F));
    }
    return made;
  }();
  return spellings;
}

}  // namespace

std::string spell_token(std::string_view bytes) {
  std::string spelling;
  for (const unsigned char byte : bytes) spelling += byte_spellings()[byte];
  return spelling;
}

std::optional<std::string> unspell_token(std::string_view spelling) {
  static const auto bytes_by_spelling = [] {
    std::unordered_map<std::string_view, char> made;
    for (int byte = 0; byte < 256; ++byte) made[byte_spellings()[byte]] = static_cast<char>(byte);
    return made;
  }();
  std::string bytes;
  while (!spelling.empty()) {
    const auto found = bytes_by_spelling.find(spelling.substr(0, spelling[0] & 0x80 ? 2 : 1));
    if (found == bytes_by_spelling.end()) return std::nullopt;
    bytes += found->second;
    spelling.remove_prefix(found->first.size());
  }
  return bytes;
}

}  // namespace lockstep::apps
