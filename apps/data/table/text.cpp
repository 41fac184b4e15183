#include "apps/data/table/text.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "apps/cli/refuse.h"
#include "apps/data/encoding.h"

namespace lockstep::apps::table {
namespace {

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

void refuse_other_formats(std::string_view file, const std::string& source) {
  constexpr std::pair<std::string_view, const char*> kSignatures[] = {
      {"PK\3\4", "a workbook or a zip archive"},
      {"\xD0\xCF\x11\xE0", "an Excel workbook"},
      {"\x1F\x8B", "compressed with gzip"},
      {"PAR1\x15", "a Parquet file"}};
  for (const auto& [signature, format] : kSignatures)
    if (file.starts_with(signature))
      refuse("{} is {}; save the table as a CSV file in UTF-8", source, format);
}

// Without a byte-order mark, UTF-16 shows in the zero halves of its ASCII characters.
bool looks_like_utf16(std::string_view file, bool big_endian) {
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

// Of a file without a byte-order mark. One that is partly UTF-8 is taken for that, and so refused.
std::string default_encoding(std::string_view file, const std::string& source) {
  if (looks_like_utf16(file, false)) return "UTF-16LE";
  if (looks_like_utf16(file, true)) return "UTF-16BE";
  if (looks_binary(file))
    refuse("{} is not a table or any other known kind of data: it starts with {}", source,
           shown(file.substr(0, 12)));
  for (std::string_view rest = file; !rest.empty();)
    if (take_character(rest) >= 0x80) return "UTF-8";
  return is_ascii(file) ? "UTF-8" : "Windows-1252";
}

// utf8proc sorts a run of accents in quadratic time, so a run longer than any language's is cut.
size_t foldable_length(std::string_view text) {
  constexpr int kLongestRun = 32;
  std::string_view rest = text;
  for (int run = 0; !rest.empty() && run < kLongestRun;) {
    const int32_t character = take_character(rest);
    const utf8proc_property_t& kind = *utf8proc_get_property(character);
    const bool is_mark_like = kind.ignorable || (kind.category >= UTF8PROC_CATEGORY_LM &&
                                                 kind.category <= UTF8PROC_CATEGORY_ME &&
                                                 kind.category != UTF8PROC_CATEGORY_LO);
    run = is_mark_like ? run + 1 : 0;
  }
  return text.size() - rest.size();
}

std::string folded_unicode(std::string_view text) {
  const auto options = static_cast<utf8proc_option_t>(
      UTF8PROC_STABLE | UTF8PROC_COMPOSE | UTF8PROC_COMPAT | UTF8PROC_CASEFOLD | UTF8PROC_IGNORE);
  std::string folded;
  while (!text.empty()) {
    const std::string_view piece = text.substr(0, foldable_length(text));
    uint8_t* result = nullptr;
    const auto length = utf8proc_map(reinterpret_cast<const uint8_t*>(piece.data()),
                                     std::ssize(piece), &result, options);
    const std::unique_ptr<uint8_t, void (*)(void*)> owner(result, std::free);
    folded += length < 0 ? piece : std::string_view(reinterpret_cast<const char*>(result), length);
    text.remove_prefix(piece.size());
  }
  return folded;
}

// A terminal would obey control characters, and bytes that are not UTF-8 may be such.
void take_safely(std::string_view& text, std::string& safe) {
  const uint8_t first_byte = text.front();
  const int32_t character = take_character(text);
  if (character < ' ' || (character >= 0x7F && character < 0xA0)) {
    safe += fmt::format("\\x{:02x}", character < 0 ? first_byte : character);
  } else {
    append_character(safe, character);
  }
}

}  // namespace

Bytes table_text(const Bytes& file, const std::string& source, const std::string& encoding,
                 Notices& notices) {
  refuse_other_formats(file.view(), source);
  if (!encoding.empty() || !marked_encoding(file.view()).empty())
    return to_utf8(file, source, encoding);
  const std::string choice = default_encoding(file.view(), source);
  if (choice != "UTF-8")
    notices.push_back(fmt::format(
        "{} is not in UTF-8, so it was read as {}; if it is in another encoding, name that with "
        "--encoding",
        source, choice));
  return to_utf8(file, source, choice, /*lenient=*/choice == "Windows-1252");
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
  std::string unicode;
  if (!is_ascii(text)) text = unicode = folded_unicode(text);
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
  while (!text.empty() && safe.size() <= kLongestShown) take_safely(text, safe);
  return safe + (text.empty() ? "\"" : "...\"");
}

std::string csv_field(std::string_view text) {
  const std::string plain = plain_punctuation(trim(text));
  std::string field;
  while (!text.empty()) {
    if (text.front() == '\t' || text.front() == '\n') {
      field += static_cast<char>(take_character(text));
    } else {
      take_safely(text, field);
    }
  }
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
