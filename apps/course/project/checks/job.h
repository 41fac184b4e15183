#pragma once

// Runs one case on real ranks. The ranks are this same program, started with --rank.

#include "checks/check.h"

namespace course {

// A folder for the ranks' journals and results, removed with all that it holds.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

struct Interrupted {
  int exit_code;
};

// Starts `program --rank NAME SIZE OPTION FOLDER` once for each rank, and waits for them.
Outcome run_case(const std::string& program, const Check& check, const Case& task);
// Runs the case again with each rank under gdb, which prints the calls that led to a crash.
void debug_case(const std::string& program, const Check& check, const Case& task);
[[noreturn]] void be_a_rank(const Check& check, Case task);

}  // namespace course
