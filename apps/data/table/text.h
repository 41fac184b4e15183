#pragma once

#include <string>
#include <string_view>

#include "apps/data/table/notices.h"
#include "lockstep/tensor/file.h"

// The text of tables: its encodings, when two spellings are the same, and how it is shown.
namespace lockstep::apps::table {

// The file as UTF-8. If neither `encoding` nor a byte-order mark names one, it is read as UTF-8,
// or else with a notice as UTF-16 or Windows-1252. Refuses workbooks and other binary files.
Bytes table_text(const Bytes& file, const std::string& source, const std::string& encoding,
                 Notices& notices);

// Without the spaces, no-break spaces, line ends and NULs at its ends.
std::string_view trim(std::string_view text);
// Equal for texts that differ only in letter case, width, spacing or how accents are composed.
std::string fold(std::string_view text);
// Turns full-width characters, and typographic spaces, minus signs and apostrophes, into ASCII.
std::string plain_punctuation(std::string_view text);

// In quotes, shortened, and with control characters escaped, for a message.
std::string shown(std::string_view text);
// As a CSV field that no spreadsheet takes for a formula, and no terminal for a command.
std::string csv_field(std::string_view text);

// "1 row", "2 rows"
std::string counted(int64_t count, std::string_view noun);

}  // namespace lockstep::apps::table
