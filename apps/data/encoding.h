#pragma once

#include <string>

#include "lockstep/tensor/file.h"

// From a file's bytes to UTF-8.
namespace lockstep::apps {

bool is_known_encoding(const std::string& name);
// What a byte-order mark at the start of `file` names, or "" if there is none.
std::string marked_encoding(std::string_view file);

// The text as UTF-8, without a byte-order mark. `encoding` is any name that iconv knows, and a
// mark in the file overrules it. Bytes that do not belong to it throw an InputError that names
// `source` and the line or, if `lenient`, become U+FFFD.
Bytes to_utf8(const Bytes& file, const std::string& source, const std::string& encoding,
              bool lenient = false);

// What a language model reads of a file. Without an encoding that is the bytes as they are, and
// rank 0 says so if they are not UTF-8.
Bytes decoded_text(const Bytes& file, const std::string& source, const std::string& encoding);

}  // namespace lockstep::apps
