// An event file is a series of records, each a protocol buffer between its length and a checksum.
// Scalars need only a few fields of TensorBoard's event.proto and summary.proto.

#include "apps/commands/train/tensorboard.h"

#include <array>
#include <bit>
#include <chrono>
#include <cstring>

#include "apps/cli/refuse.h"
#include "lockstep/kernels/log.h"

namespace lockstep::apps {
namespace {

constexpr char kEventFilePrefix[] = "events.out.tfevents.";

// A field starts with its number times 8, plus its wire type.
enum EventField : char {
  kEventWallTime = 0x09,
  kEventStep = 0x10,
  kEventFileVersion = 0x1A,
  kEventSummary = 0x2A,
  kEventSessionLog = 0x3A,
  kSessionLogStatus = 0x08,
  kSummaryValue = 0x0A,
  kValueTag = 0x0A,
  kValueSimple = 0x15,
};
constexpr uint64_t kSessionStart = 1;

template <class Unsigned>
std::string little_endian_bytes(Unsigned value) {
  std::string bytes;
  for (size_t at = 0; at < sizeof value; ++at) bytes += static_cast<char>(value >> 8 * at);
  return bytes;
}

std::string varint_field(char field, uint64_t value) {
  std::string bytes(1, field);
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string bytes_field(char field, std::string_view bytes) {
  return varint_field(field, bytes.size()).append(bytes);
}

// The bytes, and then their masked CRC-32C.
std::string with_record_checksum(const std::string& bytes) {
  static constexpr auto kTable = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t crc = byte;
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
      table[byte] = crc;
    }
    return table;
  }();
  uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) crc = crc >> 8 ^ kTable[(crc ^ byte) & 0xFF];
  return bytes + little_endian_bytes<uint32_t>(std::rotr(~crc, 15) + 0xA282EAD8);
}

double seconds_since_1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

// TensorBoard reads the files in order of name, which the microseconds keep right.
TensorBoardWriter::TensorBoardWriter(const std::filesystem::path& folder, int64_t first_step)
    : path_(folder / fmt::format("{}{:017.6f}.lockstep", kEventFilePrefix, seconds_since_1970())),
      file_(os::open_for_appending(path_)) {
  if (!file_) refuse<Error>("cannot write {}: {}", path_.string(), os::last_error().message());
  write_event(0, bytes_field(kEventFileVersion, "brain.Event:2"));
  write_event(first_step,
              bytes_field(kEventSessionLog, varint_field(kSessionLogStatus, kSessionStart)));
  flush();
}

void TensorBoardWriter::add_scalar(std::string_view tag, int64_t step, double value) {
  const std::string scalar =
      bytes_field(kValueTag, tag) + static_cast<char>(kValueSimple) +
      little_endian_bytes(std::bit_cast<uint32_t>(static_cast<float>(value)));
  write_event(step, bytes_field(kEventSummary, bytes_field(kSummaryValue, scalar)));
}

void TensorBoardWriter::write_event(int64_t step, std::string_view content) {
  const std::string event = static_cast<char>(kEventWallTime) +
                            little_endian_bytes(std::bit_cast<uint64_t>(seconds_since_1970())) +
                            varint_field(kEventStep, step).append(content);
  const auto write = [&](const std::string& part) {
    std::fwrite(part.data(), 1, part.size(), file_.get());
  };
  write(with_record_checksum(little_endian_bytes<uint64_t>(event.size())));
  write(with_record_checksum(event));
}

void TensorBoardWriter::flush() {
  if (std::fflush(file_.get()) != 0 || std::ferror(file_.get()) != 0)
    refuse<Error>("cannot write {}: {}", path_.string(), std::strerror(errno));
}

void TensorBoardWriter::remove_files(const std::filesystem::path& folder) {
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with(kEventFilePrefix) || !name.ends_with(".lockstep")) continue;
    os::unlink(entry.path());
    // On Windows, TensorBoard itself may hold it. It then drops the steps that a later file
    // repeats.
    if (std::error_code gone; exists(entry.path(), gone))
      log_notice(
          fmt::format("{} is in use, or cannot be removed, so it stays", entry.path().string()));
  }
}

}  // namespace lockstep::apps
