#pragma once

#include <string>
#include <string_view>

#include "lockstep/tensor/file.h"

// The text of tables: its encodings, when two spellings are the same, and how it is shown.
namespace lockstep::apps::table {

struct Utf8Text {
  Bytes bytes;                        // Valid UTF-8, without a byte-order mark.
  bool guessed_windows_1252 = false;  // The file was not Unicode.
};
// Reads UTF-8, UTF-16 and Windows-1252. Refuses workbooks, archives and other binary files.
Utf8Text to_utf8(const Bytes& file, const std::string& source);

// Without the spaces, no-break spaces, line ends and NULs at its ends.
std::string_view trim(std::string_view text);
// Equal for texts that differ only in letter case, width, spacing or how accents are composed.
std::string fold(std::string_view text);
// Turns full-width characters, and typographic spaces, minus signs and apostrophes, into ASCII.
std::string plain_punctuation(std::string_view text);

// In quotes, shortened, and with control characters escaped, for a message.
std::string shown(std::string_view text);
// As a CSV field that no spreadsheet takes for a formula.
std::string csv_field(std::string_view text);

// "1 row", "2 rows"
std::string counted(int64_t count, std::string_view noun);

}  // namespace lockstep::apps::table
