// An IDX file is two zero bytes, a type, a dimension count, the sizes and the data, all big-endian.
#include "lockstep/nn/data/idx.h"

#include <zlib.h>

#include <utility>

#include "lockstep/tensor/formats/encoding.h"

namespace lockstep::nn {
namespace {

namespace fs = std::filesystem;

// Inflated data takes memory in every rank, whereas a plain file is mapped.
constexpr size_t kLargestInflatedIdx = size_t{2} << 30;
constexpr size_t kBestDeflateRatio = 1032;

class GzipReader {
 public:
  explicit GzipReader(const Bytes& bytes) : rest_(bytes) {
    LOCKSTEP_REQUIRE(inflateInit2(&stream_, 16 + MAX_WBITS) == Z_OK, "zlib cannot start");
  }
  ~GzipReader() { inflateEnd(&stream_); }
  GzipReader(const GzipReader&) = delete;
  GzipReader& operator=(const GzipReader&) = delete;

  // Fewer bytes than asked for only at the end of the data.
  Bytes read(size_t size) {
    const std::shared_ptr<char[]> buffer(new char[size]);
    stream_.next_out = reinterpret_cast<Bytef*>(buffer.get());
    stream_.avail_out = static_cast<uInt>(size);
    while (stream_.avail_out > 0 && !ended_) inflate_some();
    return {buffer.get(), size - stream_.avail_out, buffer};
  }

 private:
  void inflate_some() {
    stream_.next_in = reinterpret_cast<Bytef*>(rest_.data());
    const uInt offered = stream_.avail_in = static_cast<uInt>(rest_.slice(0, 1 << 30).size());
    const int status = inflate(&stream_, Z_NO_FLUSH);
    rest_ = rest_.slice(offered - stream_.avail_in);
    if (status == Z_STREAM_END) {
      ended_ = rest_.size() == 0;
      inflateReset(&stream_);  // Gzip files may be joined end to end.
    } else if (status != Z_OK) {
      fail<InputError>("the gzip data is {}; get the file again",
                       status == Z_BUF_ERROR ? "truncated" : "damaged");
    }
  }

  Bytes rest_;
  z_stream stream_{};
  bool ended_ = false;
};

Encoding idx_encoding(std::string_view magic) {
  constexpr std::pair<char, Encoding> kTypes[] = {{0x08, Encoding::u8},  {0x09, Encoding::i8},
                                                  {0x0B, Encoding::i16}, {0x0C, Encoding::i32},
                                                  {0x0D, Encoding::f32}, {0x0E, Encoding::f64}};
  for (const auto& [code, encoding] : kTypes)
    if (magic[0] == 0 && magic[1] == 0 && magic[2] == code) return encoding;
  fail<InputError>("not an IDX file: it starts with {}", formats::excerpt(magic));
}

// `read` gives the file's next bytes.
StoredArray::Layout read_idx_header(const std::function<Bytes(size_t)>& read) {
  const auto read_word = [&] {
    const Bytes word = read(4);
    if (word.size() < 4) fail<InputError>("the file is truncated: it ends inside its header");
    return std::string(word.view());
  };
  const std::string magic = read_word();
  StoredArray::Layout layout{idx_encoding(magic)};
  layout.big_endian = layout.encoding != Encoding::u8;
  for (int dim = 0; dim < static_cast<uint8_t>(magic[3]); ++dim) {
    uint64_t size = 0;
    for (uint8_t byte : read_word()) size = size << 8 | byte;
    formats::append_size(layout.shape, size);
  }
  return layout;
}

StoredArray read_gzipped_idx(const Bytes& bytes) {
  GzipReader gzip(bytes);
  const StoredArray::Layout layout = read_idx_header([&](size_t size) { return gzip.read(size); });
  const size_t size = formats::byte_count(layout);
  if (size / kBestDeflateRatio > bytes.size())
    fail<InputError>(
        "the header claims {} bytes, more than {} bytes of gzip can hold; the file is "
        "truncated or damaged",
        size, bytes.size());
  if (size > kLargestInflatedIdx)
    fail<InputError>("it inflates to {} bytes, and the limit is 2 GiB; gunzip it first", size);
  Bytes data = gzip.read(size);
  // Reading to the end also verifies gzip's checksum.
  if (gzip.read(1).size() != 0)
    fail<InputError>("the file is damaged: it has more than the {} bytes that it claims", size);
  return {layout, std::move(data)};
}

StoredArray read_plain_idx(Bytes rest) {
  const StoredArray::Layout layout = read_idx_header(
      [&](size_t size) { return std::exchange(rest, rest.slice(size)).slice(0, size); });
  return {layout, rest};
}

// Empty if the folder has no such file. A plain one is preferred, since it can be mapped.
fs::path find_idx_file(const fs::path& folder, Split split, const char* role, int dims) {
  for (const char* extension : {"", ".gz"}) {
    for (char joint : {'-', '.'}) {
      fs::path path =
          folder / fmt::format("{}-{}{}idx{}-ubyte{}", split == Split::train ? "train" : "t10k",
                               role, joint, dims, extension);
      std::error_code ignored;
      if (fs::is_regular_file(path, ignored)) return path;
    }
  }
  return {};
}

fs::path require_idx_file(const fs::path& folder, Split split, const char* role, int dims) {
  fs::path path = find_idx_file(folder, split, role, dims);
  if (path.empty())
    fail<InputError>("{} has no {}-{}-idx{}-ubyte, gzipped or not", folder.string(),
                     split == Split::train ? "train" : "t10k", role, dims);
  return path;
}

}  // namespace

StoredArray parse_idx(const Bytes& bytes, std::string_view source) {
  return formats::in_context(source, [&] {
    return bytes.view().starts_with("\x1F\x8B") ? read_gzipped_idx(bytes) : read_plain_idx(bytes);
  });
}

StoredArray open_idx(const fs::path& path) { return parse_idx(map_file(path), path.string()); }

bool has_idx_split(const fs::path& folder, Split split) {
  return !find_idx_file(folder, split, "images", 3).empty();
}

TensorDataset::Field idx_images(const fs::path& path) {
  const StoredArray images = open_idx(path);
  StoredArray::Layout layout = images.layout();
  if (layout.shape.size() < 2)
    fail<InputError>("{}: expected images, but found the shape {}", path.string(),
                     to_string(layout.shape));
  if (layout.shape.size() == 3) layout.shape.insert(1, 1);
  return {"x", {layout, images.bytes()}, DType::f32, layout.encoding == Encoding::u8 ? 255.f : 1.f};
}

std::shared_ptr<TensorDataset> load_idx_dataset(const fs::path& folder, Split split) {
  const fs::path images_path = require_idx_file(folder, split, "images", 3);
  const fs::path labels_path = require_idx_file(folder, split, "labels", 1);
  const StoredArray labels = open_idx(labels_path);
  if (labels.shape().size() != 1 || is_floating(labels.dtype()))
    fail<InputError>("{}: expected a list of whole-number labels, but found {}{}",
                     labels_path.string(), to_string(labels.dtype()), to_string(labels.shape()));
  const TensorDataset::Field images = idx_images(images_path);
  if (images.values.shape()[0] != labels.shape()[0])
    fail<InputError>("{} has {} images, but {} has {} labels", images_path.string(),
                     images.values.shape()[0], labels_path.string(), labels.shape()[0]);
  return std::make_shared<TensorDataset>(
      std::vector<TensorDataset::Field>{images, {"y", labels, DType::i64}});
}

}  // namespace lockstep::nn
