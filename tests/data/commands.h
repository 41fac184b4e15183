#pragma once

#include <sstream>
#include <string>
#include <vector>

#include "lockstep/tensor/safetensors.h"
#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace lockstep::test {

using Lines = std::vector<std::string>;

inline Lines lines_in(const std::string& text) {
  Lines lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

class DataCommands : public testing::Test {
 protected:
  std::string path(std::string_view name) const { return folder_ / name; }
  std::string file(std::string_view name, std::string_view text) const {
    write_file(path(name), text);
    return path(name);
  }
  std::string arrays(std::string_view name, const Tensor& x, const Tensor& y) const {
    save_safetensors(path(name), {{"x", x}, {"y", y}});
    return path(name);
  }

  Outcome train(Args flags) const {
    flags.insert(flags.begin(),
                 {program("lockstep"), "train", "mlp", "--out", path("run"), "--width", "16",
                  "--lr", "0.01", "--steps", "200", "--device", "cpu"});
    return run(flags);
  }
  Outcome predict(Args flags) const {
    flags.insert(flags.begin(), {program("lockstep"), "predict", path("run")});
    return run(flags);
  }
  void expect_refusal(const Args& flags, Phrases phrases) const {
    const Outcome outcome = predict(flags);
    EXPECT_EQ(outcome.code, 2) << outcome;
    EXPECT_EQ(outcome.out, "");
    EXPECT_TRUE(contains(outcome.err, phrases));
  }

  TempDir folder_;
};

}  // namespace lockstep::test
