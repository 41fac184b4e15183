#include "apps/commands/train/tensorboard.h"

#include <cstring>
#include <set>

#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace lockstep::apps {
namespace {

using namespace test;
using namespace std::string_literals;
namespace fs = std::filesystem;
using Events = std::vector<std::string>;

// Bit by bit, as the format defines it.
uint32_t masked_crc32c(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc % 2 ? crc / 2 ^ 0x82F63B78 : crc / 2;
  }
  return (~crc >> 15 | ~crc << 17) + 0xA282EAD8;
}

std::string_view take_checked(std::string_view& rest, size_t size) {
  const std::string_view bytes = rest.substr(0, size);
  uint32_t stored = 0;
  rest.copy(reinterpret_cast<char*>(&stored), sizeof stored, size);
  EXPECT_EQ(stored, masked_crc32c(bytes));
  rest = rest.substr(size + sizeof stored);
  return bytes;
}

// Each file's events, in the order that TensorBoard reads them, without their times.
std::vector<Events> read_event_files(const fs::path& folder) {
  std::vector<Events> files;
  for (const fs::path& path : std::set<fs::path>(fs::directory_iterator(folder), {})) {
    if (!path.filename().string().starts_with("events.out.tfevents.")) continue;
    const std::string bytes = read_file(path);
    Events& events = files.emplace_back();
    for (std::string_view rest = bytes; !rest.empty();) {
      uint64_t size = 0;
      std::memcpy(&size, take_checked(rest, sizeof size).data(), sizeof size);
      events.emplace_back(take_checked(rest, size).substr(9));
    }
  }
  return files;
}

std::string session_start(char step) { return "\x10"s + step + "\x3A\x02\x08\x01"; }

TEST(TensorBoard, WritesCheckedRecords) {
  ASSERT_EQ(masked_crc32c(std::string(32, 0)), 0x0FD7FFFAU);
  const TempDir folder;
  TensorBoardWriter writer(folder.path(), /*first_step=*/7);
  writer.add_scalar("loss", 300, 1.5);
  writer.flush();
  const Events expected = {"\x10\x00\x1A\x0D"s + "brain.Event:2", session_start(7),
                           "\x10\xAC\x02\x2A\x0D\x0A\x0B\x0A\x04loss\x15\x00\x00\xC0\x3F"s};
  EXPECT_EQ(read_event_files(folder.path()), std::vector<Events>{expected});
  EXPECT_TRUE(throws([&] { TensorBoardWriter(folder / "absent", 1); }, {"cannot write", "absent"}));
}

TEST(TensorBoard, FollowsARunThroughResumeAndOverwrite) {
  const TempDir out;
  const auto train = [&](const char* steps, const char* flag) {
    const Outcome outcome = run({program("lockstep"), "train", "toy", "--data", "synthetic",
                                 "--out", out.path(), "--nproc", "2", "--steps", steps, flag});
    EXPECT_EQ(outcome.code, 0) << outcome;
    return read_event_files(out.path());
  };
  const auto steps_with = [](const Events& events, const std::string& tag) {
    std::vector<int> steps;
    for (const std::string& event : events) {
      if (event.find(static_cast<char>(tag.size()) + tag) != event.npos) steps.push_back(event[1]);
    }
    return steps;
  };
  train("3", "--resume");
  const std::vector<Events> resumed = train("5", "--resume");
  ASSERT_EQ(resumed.size(), 2U);
  EXPECT_EQ(steps_with(resumed[0], "loss"), (std::vector{1, 2, 3}));
  EXPECT_EQ(resumed[1].at(1), session_start(4));
  EXPECT_EQ(steps_with(resumed[1], "loss"), (std::vector{4, 5}));
  EXPECT_EQ(steps_with(resumed[1], "test_loss"), (std::vector{5}));
  EXPECT_EQ(train("2", "--overwrite").size(), 1U);
}

}  // namespace
}  // namespace lockstep::apps
