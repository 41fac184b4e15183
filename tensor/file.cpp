#include "lockstep/tensor/file.h"

#include <algorithm>
#include <string>
#include <system_error>

#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/os.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr size_t kSmallestMappedFile = 1 << 20;
constexpr size_t kLargestPipedFile = size_t{1} << 30;

[[noreturn]] void refuse_to_read(const fs::path& path) {
  const std::error_code cause = os::last_error();
  fail<InputError>("cannot read {}: {}", path.string(), cause.message());
}

Bytes read_to_end(const os::File& file, const fs::path& path) {
  auto text = std::make_shared<std::string>();
  for (char piece[1 << 14];;) {
    const std::optional<size_t> got = file.read(piece);
    if (!got) refuse_to_read(path);
    if (*got == 0) return {text->data(), text->size(), text};
    if (text->size() + *got > kLargestPipedFile)
      fail<InputError>("{} gave more than 1 GiB, the limit for a pipe; save it as a file first",
                       path.string());
    text->append(piece, *got);
  }
}

}  // namespace

Bytes Bytes::copy_of(std::string_view bytes) {
  const std::shared_ptr<char[]> copy(new char[bytes.size()]);
  std::copy(bytes.begin(), bytes.end(), copy.get());
  return {copy.get(), bytes.size(), copy};
}

Bytes Bytes::slice(size_t offset, size_t size) const {
  offset = std::min(offset, size_);
  return {data_ + offset, std::min(size, size_ - offset), owner_};
}

Bytes map_file(const fs::path& path) {
  const os::File file(path, os::File::Mode::read);
  if (!file) refuse_to_read(path);
  const size_t size = file.size().value_or(0);
  if (size < kSmallestMappedFile) return read_to_end(file, path);
  const std::shared_ptr<char> data = file.map(size, /*writable=*/true);
  if (!data) refuse_to_read(path);
  return {data.get(), size, data};
}

void write_file_atomically(const fs::path& path, std::span<const std::string_view> pieces) {
  // One fixed name, so that the next write clears away what a killed one left.
  const fs::path partial = path.string() + ".partial";
  std::error_code error, absent;
  if (!fs::is_directory(fs::symlink_status(partial, absent))) fs::remove(partial, absent);
  const os::File file(partial, os::File::Mode::create);
  const auto write = [&](std::string_view piece) { return file.write(piece); };
  if (file && std::all_of(pieces.begin(), pieces.end(), write) && file.sync()) {
    error = os::rename_over(partial, path);
  } else {
    error = os::last_error();
  }
  if (error) {
    if (file) fs::remove(partial, absent);
    fail("cannot write {}: {}. Any earlier file of that name is unchanged.", path.string(),
         error.message());
  }
  // The new name is durable once its folder is. The file is whole even if this fails.
  os::File(path.has_parent_path() ? path.parent_path() : ".", os::File::Mode::read).sync();
}

void write_file_atomically(const fs::path& path, std::string_view bytes) {
  write_file_atomically(path, std::span(&bytes, 1));
}

}  // namespace lockstep
