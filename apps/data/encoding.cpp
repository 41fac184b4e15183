#include "apps/data/encoding.h"

#include <iconv.h>

#include <algorithm>
#include <memory>
#include <type_traits>

#include "apps/cli/refuse.h"
#include "apps/data/table/text.h"
#include "apps/data/text/words.h"
#include "lockstep/dist/settings.h"
#include "lockstep/kernels/log.h"

namespace lockstep::apps {
namespace {

constexpr size_t kLargestDecodedText = size_t{3} << 30;
constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";

using Converter = std::unique_ptr<std::remove_pointer_t<iconv_t>, int (*)(iconv_t)>;

// Null for an unknown name. After a slash come iconv's options, which drop characters in silence.
Converter open_converter(const std::string& encoding) {
  if (encoding.empty() || encoding.find('/') != std::string::npos) return {nullptr, iconv_close};
  const iconv_t converter = iconv_open("UTF-8", encoding.c_str());
  return {converter == reinterpret_cast<iconv_t>(-1) ? nullptr : converter, iconv_close};
}

[[noreturn]] void refuse_bytes(const std::string& source, const std::string& encoding,
                               std::string_view before, std::string_view rest) {
  refuse(
      "{}, line {}: the text is not valid {} at {}. Name the file's encoding with --encoding, such "
      "as windows-1252, windows-1250 or gbk, or save it again in UTF-8",
      source, 1 + std::count(before.begin(), before.end(), '\n'), encoding,
      table::shown(rest.substr(0, 8)));
}

Bytes converted(const Bytes& file, const std::string& source, const std::string& encoding,
                bool lenient) {
  const Converter converter = open_converter(encoding);
  if (!converter)
    refuse("{}: this system's iconv does not know the encoding {}; `iconv -l` lists those it does",
           source, table::shown(encoding));
  const auto text = std::make_shared<std::string>();
  char* in = file.data();
  size_t left = file.size();
  // The last call, without input, lets out a letter that was waiting for its accent.
  for (bool done = false; !done;) {
    done = left == 0;
    char piece[1 << 14], *out = piece;
    size_t room = sizeof piece;
    const size_t before = left;
    iconv(converter.get(), done ? nullptr : &in, &left, &out, &room);
    const bool stuck = left == before;  // Its errno may belong to another C library than ours.
    text->append(piece, out);
    if (text->size() > kLargestDecodedText)
      refuse("{} is over 3 GiB as UTF-8, the limit for --encoding; convert it with iconv", source);
    if (!stuck || done) continue;
    if (!lenient) refuse_bytes(source, encoding, *text, {in, left});
    text->append("\uFFFD");
    ++in, --left;
  }
  return {text->data(), text->size(), text};
}

}  // namespace

bool is_known_encoding(const std::string& name) { return open_converter(name) != nullptr; }

std::string marked_encoding(std::string_view file) {
  using namespace std::string_view_literals;
  constexpr std::pair<std::string_view, const char*> kMarks[] = {{kUtf8Mark, "UTF-8"},
                                                                 {"\xFF\xFE\0\0"sv, "UTF-32LE"},
                                                                 {"\0\0\xFE\xFF"sv, "UTF-32BE"},
                                                                 {"\xFF\xFE", "UTF-16LE"},
                                                                 {"\xFE\xFF", "UTF-16BE"}};
  for (const auto& [mark, name] : kMarks)
    if (file.starts_with(mark)) return name;
  return {};
}

Bytes to_utf8(const Bytes& file, const std::string& source, const std::string& encoding,
              bool lenient) {
  const std::string marked = marked_encoding(file.view());
  const std::string& name = marked.empty() ? encoding : marked;
  const bool is_utf8 = table::fold(name) == "utf-8";  // Then the file stays mapped.
  const Bytes text = is_utf8 ? file : converted(file, source, name, lenient);
  const std::string_view view = text.view();
  if (const size_t valid = valid_utf8_length(view); valid < view.size())
    refuse_bytes(source, name, view.substr(0, valid), view.substr(valid));
  return text.slice(view.starts_with(kUtf8Mark) ? kUtf8Mark.size() : 0);
}

Bytes decoded_text(const Bytes& file, const std::string& source, const std::string& encoding) {
  if (!encoding.empty()) return to_utf8(file, source, encoding);
  const std::string_view text = file.view();
  if (dist::read_settings().rank != 0) return file;
  const bool has_zeros = text.substr(0, 4096).find('\0') != std::string_view::npos;  // As UTF-16.
  if (has_zeros || valid_utf8_length(text) < text.size())
    log_notice(source +
               " is not plain UTF-8, so the model learns its bytes as they are. If it is text, "
               "name its encoding with --encoding; if it is compressed, unpack it first");
  return file;
}

}  // namespace lockstep::apps
