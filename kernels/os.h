#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>

// What a training program needs of the operating system, and the standard library lacks.
namespace lockstep::os {

// Why this thread's last call to the system failed.
std::error_code last_error();

// An open file, which child processes do not inherit. A call that fails returns false or nothing,
// and last_error() tells why.
class File {
 public:
  enum class Mode : uint8_t {
    read,
    peek,            // Reads, and never waits: not even if the path leads to a pipe.
    append,          // Creates the file if need be.
    create,          // Fails if the file exists.
    create_private,  // The same, and only this user may open it.
    share_private,   // Reads and writes. Creates it privately if need be, and follows no link.
  };

  File(const std::filesystem::path& path, Mode mode);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  explicit operator bool() const { return handle_ >= 0; }

  // Nothing unless it is a plain file.
  std::optional<size_t> size() const;
  bool belongs_to_this_user() const;
  // Whether the path leads to this very file, and not to one that has taken its name.
  bool is_at(const std::filesystem::path& path) const;
  // Where it is now. Nothing if it was removed, or if the system cannot tell.
  std::optional<std::filesystem::path> whereabouts() const;

  // The number of bytes, which is 0 at the end.
  std::optional<size_t> read(std::span<char> into) const;
  bool write(std::string_view bytes) const;
  bool resize(size_t bytes) const;
  // Returns once what was written is on the disk.
  bool sync() const;
  // Keeps other lockers out until this File goes. If one is in, and there is to be no wait, the
  // error is operation_would_block.
  bool lock(bool wait);
  // The mapping outlives this File. Writes to it never reach the disk.
  std::shared_ptr<char> map(size_t bytes, bool writable) const;

 private:
  int handle_;
  bool is_locked_ = false;
};

// Why this process may not write there, if it may not.
std::error_code check_writable(const std::filesystem::path& path);
// TMPDIR, or else the system's.
std::filesystem::path temp_folder();
uint64_t user_id();

// For this process and those that it starts. No other thread may use the environment meanwhile.
void set_variable(const std::string& name, const std::string& value);
// Nothing unless the stream is a terminal.
std::optional<size_t> terminal_columns(std::FILE* stream);

// All of the machine's, whether or not this process may use them.
int online_cores();
// Nothing if there is no limit.
std::optional<uint64_t> open_file_limit();
size_t peak_resident_bytes();

}  // namespace lockstep::os
