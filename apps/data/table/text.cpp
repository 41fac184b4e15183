#include "apps/data/table/text.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>

#include "apps/cli/refuse.h"

namespace lockstep::apps::table {
namespace {

using namespace std::string_view_literals;

// Removes the first character and returns it; removes one byte and returns -1 if there is none.
int32_t take_character(std::string_view& text) {
  int32_t character = static_cast<uint8_t>(text.front());
  std::ptrdiff_t length = 1;
  if (character >= 0x80)
    length = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text),
                              &character);
  text.remove_prefix(std::max<std::ptrdiff_t>(length, 1));
  return length > 0 ? character : -1;
}

void append_character(std::string& text, int32_t character) {
  uint8_t bytes[4];
  text.append(reinterpret_cast<const char*>(bytes), utf8proc_encode_char(character, bytes));
}

Bytes owned_bytes(std::string text) {
  const auto owner = std::make_shared<std::string>(std::move(text));
  return {owner->data(), owner->size(), owner};
}

int64_t line_after(std::string_view text) { return 1 + std::count(text.begin(), text.end(), '\n'); }

void refuse_other_formats(std::string_view file, const std::string& source) {
  constexpr std::pair<std::string_view, const char*> kSignatures[] = {
      {"PK\3\4", "a workbook or a zip archive"}, {"\xD0\xCF\x11\xE0", "an Excel workbook"},
      {"\x1F\x8B", "compressed with gzip"},      {"PAR1\x15", "a Parquet file"},
      {"\xFF\xFE\0\0"sv, "in UTF-32"},           {"\0\0\xFE\xFF"sv, "in UTF-32"}};
  for (const auto& [signature, format] : kSignatures)
    if (file.starts_with(signature))
      refuse("{} is {}; save the table as a CSV file in UTF-8", source, format);
}

std::string from_utf16(std::string_view file, bool big_endian, const std::string& source) {
  if (file.size() % 2 != 0) refuse("{} is truncated: it ends inside a UTF-16 character", source);
  const auto unit = [&](size_t at) -> int32_t {
    if (at >= file.size()) return 0;
    return static_cast<uint8_t>(file[at + !big_endian]) << 8 |
           static_cast<uint8_t>(file[at + big_endian]);
  };
  std::string text;
  for (size_t at = unit(0) == 0xFEFF ? 2 : 0; at < file.size(); at += 2) {
    int32_t character = unit(at);
    if ((character & 0xFC00) == 0xD800 && (unit(at + 2) & 0xFC00) == 0xDC00) {
      at += 2;
      character = 0x10000 + ((character & 0x3FF) << 10 | (unit(at) & 0x3FF));
    }
    if (!utf8proc_codepoint_valid(character))
      refuse("{}, line {}: the text is not valid UTF-16", source, line_after(text));
    append_character(text, character);
  }
  return text;
}

std::string from_windows_1252(std::string_view file) {
  // Bytes 0x80 to 0x9F. The others are their own code points.
  constexpr std::u16string_view kSpecial =
      u"€\uFFFD‚ƒ„…†‡ˆ‰Š‹Œ\uFFFDŽ\uFFFD\uFFFD‘’“”•–—˜™š›œ\uFFFDžŸ";
  static_assert(kSpecial.size() == 32);
  std::string text;
  for (uint8_t byte : file) append_character(text, byte >> 5 == 4 ? kSpecial[byte - 0x80] : byte);
  return text;
}

// Without a byte-order mark, UTF-16 shows in the zero halves of its ASCII characters.
bool looks_like_utf16(std::string_view file, bool big_endian) {
  if (file.starts_with(big_endian ? "\xFE\xFF" : "\xFF\xFE")) return true;
  const std::string_view start = file.substr(0, 4096);
  size_t zeros[2] = {};
  for (size_t at = 0; at < start.size(); ++at) zeros[at % 2] += start[at] == 0;
  return zeros[!big_endian] > start.size() / 8 && zeros[big_endian] <= zeros[!big_endian] / 8;
}

bool looks_binary(std::string_view file) {
  const std::string_view start = file.substr(0, 4096);
  const auto is_binary = [](uint8_t byte) {
    return byte > 0 && byte < ' ' && (byte < 9 || byte > 13);
  };
  return std::count_if(start.begin(), start.end(), is_binary) > std::ssize(start) / 16 + 2;
}

bool is_blank(char byte) { return byte == ' ' || byte == 0 || (byte >= '\t' && byte <= '\r'); }

bool is_ascii(std::string_view text) {
  return std::all_of(text.begin(), text.end(), [](uint8_t byte) { return byte < 0x80; });
}

}  // namespace

Utf8Text to_utf8(const Bytes& file, const std::string& source) {
  refuse_other_formats(file.view(), source);
  for (bool big_endian : {false, true})
    if (looks_like_utf16(file.view(), big_endian))
      return {owned_bytes(from_utf16(file.view(), big_endian, source))};
  if (looks_binary(file.view()))
    refuse("{} is not a table or any other known kind of data: it starts with {}", source,
           shown(file.view().substr(0, 12)));

  bool has_utf8 = file.view().starts_with("\xEF\xBB\xBF");
  const Bytes text = file.slice(has_utf8 ? 3 : 0);
  size_t first_invalid = SIZE_MAX;
  for (std::string_view rest = text.view(); !rest.empty();) {
    const size_t at = text.size() - rest.size();
    const int32_t character = take_character(rest);
    if (character < 0) first_invalid = std::min(first_invalid, at);
    has_utf8 |= character >= 0x80;
  }
  if (first_invalid == SIZE_MAX) return {text};
  if (has_utf8)
    refuse("{}, line {}: the text is not valid UTF-8 at {}; save the table again in UTF-8", source,
           line_after(text.view().substr(0, first_invalid)),
           shown(text.view().substr(first_invalid, 8)));
  return {owned_bytes(from_windows_1252(text.view())), true};
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view kWideBlanks[] = {"\u00A0", "\u202F", "\u3000", "\u200B", "\uFEFF"};
  for (size_t before = 0; text.size() != before;) {
    before = text.size();
    while (!text.empty() && is_blank(text.front())) text.remove_prefix(1);
    while (!text.empty() && is_blank(text.back())) text.remove_suffix(1);
    if (text.empty() || ((text.front() | text.back()) & 0x80) == 0) break;
    for (std::string_view blank : kWideBlanks) {
      if (text.starts_with(blank)) text.remove_prefix(blank.size());
      if (text.ends_with(blank)) text.remove_suffix(blank.size());
    }
  }
  return text;
}

std::string fold(std::string_view text) {
  std::unique_ptr<uint8_t, void (*)(void*)> mapped(nullptr, std::free);
  if (!is_ascii(text)) {
    uint8_t* result = nullptr;
    const auto options = static_cast<utf8proc_option_t>(
        UTF8PROC_STABLE | UTF8PROC_COMPOSE | UTF8PROC_COMPAT | UTF8PROC_CASEFOLD | UTF8PROC_IGNORE);
    const auto length = utf8proc_map(reinterpret_cast<const uint8_t*>(text.data()),
                                     std::ssize(text), &result, options);
    mapped.reset(result);
    if (length >= 0) text = {reinterpret_cast<const char*>(result), static_cast<size_t>(length)};
  }
  std::string folded;
  for (char byte : trim(text)) {
    if (!is_blank(byte)) {
      folded += byte >= 'A' && byte <= 'Z' ? static_cast<char>(byte - 'A' + 'a') : byte;
    } else if (folded.back() != ' ') {
      folded += ' ';
    }
  }
  return folded;
}

std::string plain_punctuation(std::string_view text) {
  if (is_ascii(text)) return std::string(text);
  std::string plain;
  while (!text.empty()) {
    int32_t character = take_character(text);
    if (character >= 0xFF01 && character <= 0xFF5E) character -= 0xFF01 - '!';
    if (character == U'−' || character == U'–') character = '-';
    if (character == U'’') character = '\'';
    if (character >= 0x80 && utf8proc_category(character) == UTF8PROC_CATEGORY_ZS) character = ' ';
    append_character(plain, character < 0 ? 0xFFFD : character);
  }
  return plain;
}

std::string shown(std::string_view text) {
  constexpr size_t kLongestShown = 60;
  std::string safe = "\"";
  while (!text.empty() && safe.size() <= kLongestShown) {
    const uint8_t first_byte = text.front();
    const int32_t character = take_character(text);
    if (character < ' ' || (character >= 0x7F && character < 0xA0)) {
      safe += fmt::format("\\x{:02x}", character < 0 ? first_byte : character);
    } else {
      append_character(safe, character);
    }
  }
  return safe + (text.empty() ? "\"" : "...\"");
}

std::string csv_field(std::string_view text) {
  std::string field(text);
  const std::string plain = plain_punctuation(trim(text));
  const bool is_signed_number = plain.size() > 1 && (plain[0] == '-' || plain[0] == '+') &&
                                plain.find_first_not_of("0123456789.,", 1) == std::string::npos;
  if (plain.find_first_of("=+-@") == 0 && !is_signed_number) field.insert(0, "'");
  // Semicolons and tabs end a field in some spreadsheets. A lone empty field is not an empty line.
  if (!field.empty() && field.find_first_of(",;\t\"\r\n") == std::string::npos) return field;
  std::string in_quotes = "\"";
  for (char byte : field) in_quotes.append(byte == '"' ? 2 : 1, byte);
  return in_quotes + '"';
}

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace lockstep::apps::table
