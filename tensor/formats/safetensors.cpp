// A safetensors file is the header's length as a u64, a JSON header that gives each tensor's
// dtype, shape and place, and the data, which the tensors must cover exactly.
#include "lockstep/tensor/safetensors.h"

#include <cstring>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "lockstep/tensor/formats/encoding.h"

namespace lockstep {
namespace {

using formats::excerpt;

constexpr uint64_t kLongestSafetensorsHeader = 100'000'000;
constexpr std::string_view kMetadataKey = "__metadata__";

struct HeaderEntry {
  std::string name;
  StoredArray::Layout layout;
  std::vector<uint64_t> offsets;
  std::set<std::string> fields;
};

// Takes the JSON parser's events. With no tree in between, duplicate keys are seen, and deep or
// stray values are refused before they cost memory.
class HeaderReader {
 public:
  std::vector<HeaderEntry> entries;
  Metadata metadata;

  bool start_object(size_t) {
    if (depth_ > 1) refuse("an object");
    if (depth_++ == 1 && !in_metadata()) entries.push_back({name_});
    return true;
  }
  bool end_object() {
    if (--depth_ != 1 || in_metadata()) return true;
    if (std::exchange(entries.back().fields, {}).size() != 3 || entries.back().offsets.size() != 2)
      fail<InputError>("tensor {} needs a dtype, a shape and two data_offsets", excerpt(name_));
    return true;
  }
  bool key(std::string& text) {
    (depth_ == 1 ? name_ : field_) = text;
    const bool is_new = depth_ == 1     ? names_.insert(text).second
                        : in_metadata() ? !metadata.contains(text)
                                        : entries.back().fields.insert(text).second;
    if (!is_new) fail<InputError>("the header has the key {} twice", excerpt(text));
    return true;
  }
  bool start_array(size_t) {
    if (depth_ != 2 || in_metadata() || (field_ != "shape" && field_ != "data_offsets"))
      refuse("a list");
    ++depth_;
    return true;
  }
  bool end_array() {
    --depth_;
    return true;
  }
  bool string(std::string& text) {
    if (depth_ != 2 || (!in_metadata() && field_ != "dtype")) refuse("text");
    if (in_metadata()) {
      metadata[field_] = text;
    } else {
      entries.back().layout.encoding = encoding_named(text);
    }
    return true;
  }
  bool number_unsigned(uint64_t value) {
    if (depth_ != 3) refuse("a number");
    HeaderEntry& entry = entries.back();
    if (field_ == "shape") {
      formats::append_size(entry.layout.shape, value);
    } else {
      if (entry.offsets.size() == 2) refuse("a third offset");
      entry.offsets.push_back(value);
    }
    return true;
  }
  bool null() {
    if (depth_ != 1 || !in_metadata()) refuse("null");
    return true;
  }
  bool number_integer(int64_t) { refuse("a negative number"); }
  bool number_float(double, const std::string&) { refuse("a fraction or too large a number"); }
  bool boolean(bool) { refuse("a boolean"); }
  bool binary(nlohmann::json::binary_t&) { refuse("binary data"); }
  bool parse_error(size_t position, const std::string&, const std::exception&) {
    fail<InputError>("the header is damaged: it is not valid JSON at its byte {}", position);
  }

 private:
  bool in_metadata() const { return name_ == kMetadataKey; }

  Encoding encoding_named(std::string_view text) const {
    for (const formats::EncodingInfo& known : formats::kEncodings)
      if (known.safetensors_name == text) return known.encoding;
    fail<InputError>("tensor {} has the dtype {}, which cannot be read; save it as F32",
                     excerpt(name_), excerpt(text));
  }

  [[noreturn]] void refuse(const char* found) const {
    fail<InputError>("the header is damaged: {} is out of place in {}", found,
                     excerpt(depth_ < 2 ? name_ : name_ + "/" + field_));
  }

  int depth_ = 0;
  std::string name_, field_;
  std::set<std::string> names_;
};

std::string_view header_of(std::string_view file) {
  if (file.starts_with("version https://git-lfs"))
    fail<InputError>("it is a Git LFS pointer; fetch the file itself with `git lfs pull`");
  if (file.starts_with("PK\3\4"))
    fail<InputError>("it is a zip archive, as from torch.save; use safetensors.torch.save_file");
  if (file.size() < 10) fail<InputError>("the file is truncated: it has {} bytes", file.size());
  if (file[8] != '{')
    fail<InputError>("not a safetensors file: it starts with {}", excerpt(file.substr(0, 12)));
  uint64_t length = 0;
  memcpy(&length, file.data(), 8);
  if (length > kLongestSafetensorsHeader)
    fail<InputError>("the header claims {} bytes; the limit is {}", length,
                     kLongestSafetensorsHeader);
  if (length > file.size() - 8)
    fail<InputError>("the file is truncated: it ends inside its header of {} bytes", length);
  return file.substr(8, length);
}

// Checks the whole file, and hands each array to `take` in the order of the data.
Metadata read_arrays(const Bytes& bytes,
                     const std::function<void(const std::string&, const StoredArray&)>& take) {
  const std::string_view header = header_of(bytes.view());
  HeaderReader reader;
  nlohmann::json::sax_parse(header.begin(), header.end(), &reader);
  std::multimap<std::pair<uint64_t, uint64_t>, const HeaderEntry*> by_place;
  for (const HeaderEntry& entry : reader.entries)
    by_place.insert({{entry.offsets[0], entry.offsets[1]}, &entry});

  const Bytes data = bytes.slice(8 + header.size());
  uint64_t covered = 0;
  for (const auto& placed : by_place) {
    const HeaderEntry& entry = *placed.second;
    formats::in_context("tensor " + excerpt(entry.name), [&] {
      const auto [begin, end] = placed.first;
      if (begin != covered || end < begin)
        fail<InputError>("its data_offsets are [{}, {}], but the data before it ends at {}", begin,
                         end, covered);
      if (end > data.size())
        fail<InputError>(
            "it ends at byte {}, but there are {} bytes of data; the file is truncated", end,
            data.size());
      take(entry.name, StoredArray(entry.layout, data.slice(begin, end - begin)));
      covered = end;
    });
  }
  if (covered != data.size())
    fail<InputError>("the file is damaged: its last {} bytes belong to no tensor",
                     data.size() - covered);
  return std::move(reader.metadata);
}

std::string json_string(const std::string& text) {
  try {
    return nlohmann::json(text).dump();
  } catch (const nlohmann::json::exception&) {
    fail("safetensors: names and metadata must be UTF-8, but {} is not", excerpt(text));
  }
}

// A file's contents, as pieces that point at the tensors' own memory.
class FileImage {
 public:
  FileImage(const NamedTensors& tensors, Metadata metadata) {
    // Wide elements go first, which aligns every tensor without padding.
    for (const auto& [name, tensor] : tensors) {
      LOCKSTEP_REQUIRE(name != kMetadataKey, "safetensors: no tensor may be named {}", name);
      LOCKSTEP_REQUIRE(tensor.defined(), "safetensors: tensor {} is undefined", excerpt(name));
      arrays_.insert({{-static_cast<int>(size_of(tensor.dtype())), name}, tensor});
    }
    metadata.emplace("format", "pt");
    write_header(metadata);
  }

  std::vector<std::string_view> pieces() const {
    std::vector<std::string_view> pieces = {header_};
    for (const auto& [key, array] : arrays_) pieces.push_back(array.bytes().view());
    return pieces;
  }

 private:
  void write_header(const Metadata& metadata) {
    header_ = fmt::format("{:8}{{\"{}\":{{", "", kMetadataKey);
    for (const auto& [key, value] : metadata)
      header_ += fmt::format("{}:{},", json_string(key), json_string(value));
    header_.back() = '}';
    size_t offset = 0;
    for (const auto& [key, array] : arrays_) {
      std::string shape = to_string(array.shape());
      std::erase(shape, ' ');
      const size_t begin = std::exchange(offset, offset + array.bytes().size());
      header_ += fmt::format(
          R"(,{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", json_string(key.second),
          formats::info(array.layout().encoding).safetensors_name, shape, begin, offset);
    }
    header_ += '}';
    header_.resize((header_.size() + 7) / 8 * 8, ' ');
    const uint64_t length = header_.size() - 8;
    LOCKSTEP_REQUIRE(length <= kLongestSafetensorsHeader,
                     "safetensors: the names and metadata take {} bytes; the limit is {}", length,
                     kLongestSafetensorsHeader);
    memcpy(header_.data(), &length, 8);
  }

  std::string header_;
  std::map<std::pair<int, std::string>, StoredArray> arrays_;
};

}  // namespace

Safetensors parse_safetensors(const Bytes& bytes, std::string_view source) {
  Safetensors file;
  const auto take = [&](const std::string& name, const StoredArray& array) {
    file.tensors.set(name, array.tensor());
  };
  file.metadata = formats::in_context(source, [&] { return read_arrays(bytes, take); });
  return file;
}

Safetensors load_safetensors(const std::filesystem::path& path) {
  return parse_safetensors(map_file(path), path.string());
}

std::map<std::string, StoredArray> open_safetensors(const std::filesystem::path& path) {
  const Bytes bytes = map_file(path);
  std::map<std::string, StoredArray> arrays;
  const auto take = [&](const std::string& name, const StoredArray& array) {
    arrays.emplace(name, array);
  };
  formats::in_context(path.string(), [&] { return read_arrays(bytes, take); });
  return arrays;
}

void save_safetensors(const std::filesystem::path& path, const NamedTensors& tensors,
                      const Metadata& metadata) {
  const FileImage image(tensors, metadata);
  write_file_atomically(path, image.pieces());
}

std::string serialize_safetensors(const NamedTensors& tensors, const Metadata& metadata) {
  const FileImage image(tensors, metadata);
  const std::vector<std::string_view> pieces = image.pieces();
  size_t size = 0;
  for (std::string_view piece : pieces) size += piece.size();
  std::string bytes;
  bytes.reserve(size);
  for (std::string_view piece : pieces) bytes += piece;
  return bytes;
}

}  // namespace lockstep
