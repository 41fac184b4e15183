// An .npy file is a magic string, a version, the header's length, a header that is a Python
// dictionary, and the data.
#include "lockstep/tensor/npy.h"

#include <charconv>
#include <cstring>
#include <set>

#include "lockstep/tensor/detail/raw.h"
#include "lockstep/tensor/formats/encoding.h"

namespace lockstep {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr size_t kLongestNpyHeader = 65535;

// Reads {'descr': '<f4', 'fortran_order': False, 'shape': (3, 2), }
class NpyHeaderParser {
 public:
  explicit NpyHeaderParser(std::string_view text) : rest_(text) {}

  StoredArray::Layout parse() {
    std::set<std::string_view> keys;
    expect("{");
    while (!take("}")) {
      const std::string_view key = string();
      if (!keys.insert(key).second)
        fail<InputError>("the header has {} twice", formats::excerpt(key));
      expect(":");
      value_of(key);
      if (!take(",") && !rest_.starts_with('}')) refuse("a comma");
    }
    if (keys.size() != 3) fail<InputError>("the header needs descr, fortran_order and shape");
    return layout_;
  }

 private:
  void value_of(std::string_view key) {
    if (key == "descr") {
      if (take("["))
        fail<InputError>("it holds records with named fields; save a plain array of numbers");
      descriptor(string());
    } else if (key == "fortran_order") {
      layout_.column_major = take("True");
      if (!layout_.column_major) expect("False");
    } else if (key == "shape") {
      shape();
    } else {
      fail<InputError>("the header has the unknown key {}", formats::excerpt(key));
    }
  }

  void descriptor(std::string_view text) {
    layout_.big_endian = text.starts_with('>');
    const std::string_view code = text.substr(text.find_first_of("<>|=") == 0 ? 1 : 0);
    if (code.starts_with('O'))
      fail<InputError>("it holds pickled Python objects; save it after .astype('float32')");
    for (const formats::EncodingInfo& known : formats::kEncodings) {
      if (code.empty() || known.npy_name != code) continue;
      layout_.encoding = known.encoding;
      return;
    }
    fail<InputError>("its dtype is {}, but only floats, integers and booleans can be read",
                     formats::excerpt(text));
  }

  void shape() {
    expect("(");
    while (!take(")")) {
      uint64_t size = 0;
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), size);
      if (error != std::errc()) refuse("a size");
      rest_.remove_prefix(end - rest_.data());
      formats::append_size(layout_.shape, size);
      take("L");  // Python 2 wrote 3L.
      if (!take(",") && !rest_.starts_with(')')) refuse("a comma");
    }
  }

  std::string_view string() {
    const char quote = take("'") ? '\'' : '"';
    if (quote == '"') expect("\"");
    const size_t end = rest_.find(quote);
    if (end == std::string_view::npos) refuse("a closing quote");
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return text;
  }

  bool take(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }
  void expect(std::string_view token) {
    if (!take(token)) refuse(token);
  }
  [[noreturn]] void refuse(std::string_view expected) const {
    fail<InputError>("the header is damaged: expected {} at {}", expected, formats::excerpt(rest_));
  }

  std::string_view rest_;
  StoredArray::Layout layout_;
};

StoredArray read_npy(const Bytes& bytes) {
  const std::string_view file = bytes.view();
  if (file.starts_with("PK"))
    fail<InputError>("it is a zip archive, such as .npz; unzip it to get the .npy files");
  if (!file.starts_with(kNpyMagic))
    fail<InputError>("not an .npy file: it starts with {}", formats::excerpt(file.substr(0, 8)));
  if (file.size() < 12) fail<InputError>("the file is truncated: it has {} bytes", file.size());
  const int version = static_cast<uint8_t>(file[6]);
  if (version < 1 || version > 3)
    fail<InputError>("its .npy version is {}, but only 1 to 3 can be read", version);

  const size_t start = version == 1 ? 10 : 12;
  size_t length = 0;
  memcpy(&length, &file[8], start - 8);
  if (length > kLongestNpyHeader)
    fail<InputError>("the header claims {} bytes; the limit is {}", length, kLongestNpyHeader);
  if (length > file.size() - start)
    fail<InputError>("the file is truncated: it ends inside its header of {} bytes", length);
  return {NpyHeaderParser(file.substr(start, length)).parse(), bytes.slice(start + length)};
}

}  // namespace

StoredArray parse_npy(const Bytes& bytes, std::string_view source) {
  return formats::in_context(source, [&] { return read_npy(bytes); });
}

StoredArray open_npy(const std::filesystem::path& path) {
  return parse_npy(map_file(path), path.string());
}

Tensor load_npy(const std::filesystem::path& path) {
  const StoredArray array = open_npy(path);
  return formats::in_context(path.string(), [&] { return array.tensor(); });
}

void save_npy(const std::filesystem::path& path, const Tensor& tensor) {
  const StoredArray array(tensor.dtype() == DType::bf16 ? raw::to(tensor, DType::f32) : tensor);
  std::string sizes;
  for (int64_t size : array.shape()) sizes += fmt::format("{}{}", sizes.empty() ? "" : ", ", size);
  if (array.shape().size() == 1) sizes += ',';

  const formats::EncodingInfo& element = formats::info(array.layout().encoding);
  std::string header = fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}), }}",
                                   element.size == 1 ? '|' : '<', element.npy_name, sizes);
  header.append(63 - (10 + header.size()) % 64, ' ');  // The data starts on a multiple of 64.
  header += '\n';
  const char version_and_length[] = {1, 0, static_cast<char>(header.size() & 0xFF),
                                     static_cast<char>(header.size() >> 8)};
  const std::string_view pieces[] = {
      kNpyMagic, {version_and_length, 4}, header, array.bytes().view()};
  write_file_atomically(path, pieces);
}

}  // namespace lockstep
