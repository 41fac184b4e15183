#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace lockstep {

// A shared handle to bytes in memory or in a mapped file. Writes never reach the file.
class Bytes {
 public:
  Bytes() = default;
  Bytes(char* data, size_t size, std::shared_ptr<void> owner)
      : data_(data), size_(size), owner_(std::move(owner)) {}
  static Bytes copy_of(std::string_view bytes);

  char* data() const { return data_; }
  size_t size() const { return size_; }
  std::string_view view() const { return {data_, size_}; }
  const std::shared_ptr<void>& owner() const { return owner_; }
  // Clamps its ends.
  Bytes slice(size_t offset, size_t size = SIZE_MAX) const;

 private:
  char* data_ = nullptr;
  size_t size_ = 0;
  std::shared_ptr<void> owner_;
};

// Maps the file, so that ranks share its pages and it may exceed memory. While it is in use it may
// be replaced or removed, but not rewritten in place. Small files, and pipes of up to 1 GiB, are
// read instead. Throws InputError.
Bytes map_file(const std::filesystem::path& path);

// Writes the pieces to a neighbouring file, syncs it and renames it: after a kill, a power cut or a
// full disk, `path` holds the old contents or the new, whole. One writer to a path at a time.
void write_file_atomically(const std::filesystem::path& path,
                           std::span<const std::string_view> pieces);
void write_file_atomically(const std::filesystem::path& path, std::string_view bytes);

}  // namespace lockstep
