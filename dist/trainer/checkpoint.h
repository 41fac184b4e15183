#pragma once

#include <filesystem>
#include <optional>

#include "lockstep/dist/ddp/replicated.h"
#include "lockstep/dist/trainer/saved_optimizer.h"

// The checkpoint file, as docs/checkpoints.md describes it. Every function is collective, only
// rank 0 touches the file, and what fails there is thrown on all ranks.
namespace lockstep::dist::detail {

// Where a run has got to, beyond its tensors.
struct RunPosition {
  int64_t step = 0;
  int64_t batches = 0;  // Taken from the loader.
  int64_t non_finite_streak = 0;
};

struct Checkpoint {
  const std::filesystem::path& path;
  Replicated& shared;
  nn::Optimizer& optimizer;
  const Metadata& definition;
  std::string gpu_kernels = {};  // If they differ on a resume, that is only worth a notice.
  // Set while the file has optimizer groups that the program has yet to add. Filled on rank 0.
  std::optional<SavedOptimizer> waiting = {};

  // Makes the file's folder. Throws InputError if a save is bound to fail.
  void prepare() const;
  void write(const RunPosition& position) const;
  // Nothing if there is no file. Throws InputError before changing anything if it is damaged or its
  // definition differs.
  std::optional<RunPosition> read();
  // Before the state is used: loads those groups, or throws InputError if they are still absent.
  void finish_reading();
};

}  // namespace lockstep::dist::detail
