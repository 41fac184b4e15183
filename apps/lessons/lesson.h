#pragma once

// What the lessons share.

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <lockstep/lockstep.h>

#include "apps/cli/command.h"

namespace lesson {

// A lesson stops with an error if what it teaches is not so.
inline void claim(bool holds, const std::string& what) {
  if (!holds) throw lockstep::Error("this should hold, but does not: " + what);
}

inline float largest_difference(const lockstep::Tensor& a, const lockstep::Tensor& b) {
  return max(abs(a - b)).item();
}

// Collective. Rank 0 prints every rank's line, in order.
inline void print_in_order(const lockstep::dist::ProcessGroup& group, const std::string& line) {
  const std::vector<std::string> lines = group.all_gather_text(line);
  if (group.rank() == 0) fmt::print("{}\n", fmt::join(lines, "\n"));
}

// All parameters in one row.
inline lockstep::Tensor weights_of(const lockstep::nn::Module& model) {
  std::vector<lockstep::Tensor> pieces;
  for (const auto& parameter : model.parameters()) pieces.push_back(parameter.detach().flatten());
  return cat(pieces).to(lockstep::Device::cpu);
}

// Linear layers with ReLUs between them, and the same starting weights for the same seed.
struct Network : lockstep::nn::Sequential {
  Network(int layers, int64_t width, uint64_t seed = 0) {
    lockstep::manual_seed(seed);
    for (int i = 0; i < layers; ++i) {
      if (i > 0) append<lockstep::nn::ReLU>();
      append<lockstep::nn::Linear>(width, width);
    }
  }
};

// Parses the common flags, starts the ranks, and calls `body` in each with their group.
inline int run_on_ranks(int argc, char** argv, int default_ranks, const char* description,
                        void (*body)(const lockstep::dist::ProcessGroup&)) {
  lockstep::cli::Command command(std::filesystem::path(argv[0]).stem().string(), description);
  command.runs_on_ranks(default_ranks);
  command.action([body] { body(lockstep::dist::init_process_group()); });
  return command.main(argc, argv);
}

}  // namespace lesson
