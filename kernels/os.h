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

// A buffered, binary stream, or null. Unlike fopen's on Windows, its file can be replaced
// meanwhile.
using Stream = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;
Stream open_for_appending(const std::filesystem::path& path);

// For those of std::filesystem, which with MinGW lose the server in \\server\share. None throws.
std::filesystem::path absolute(const std::filesystem::path& path);
// Also without "." and "..".
std::filesystem::path normalized(const std::filesystem::path& path);
// Also with symbolic links followed, on POSIX.
std::filesystem::path canonical(const std::filesystem::path& path);

// Gives a file the name of another in one step. On Windows it takes two while that one is open.
std::error_code rename_over(const std::filesystem::path& from, const std::filesystem::path& to);
// Frees the name of a file, if there is one. Those who have it open or mapped keep it.
void unlink(const std::filesystem::path& path);
// Why this process may not write there, if it may not.
std::error_code check_writable(const std::filesystem::path& path);
// TMPDIR, or else the system's.
std::filesystem::path temp_folder();
// The path of a file that swallows what is written to it.
const char* null_device();
uint64_t user_id();

// For this process and those that it starts. No other thread may use the environment meanwhile.
void set_variable(const std::string& name, const std::string& value);
// Before the first write to the stream.
void flush_each_line(std::FILE* stream);
// Nothing unless the stream is a terminal.
std::optional<size_t> terminal_columns(std::FILE* stream);

// All of the machine's, whether or not this process may use them.
int online_cores();
// Nothing if there is no limit.
std::optional<uint64_t> open_file_limit();
size_t peak_resident_bytes();
// Used by all of this process's threads.
double cpu_seconds();

}  // namespace lockstep::os
