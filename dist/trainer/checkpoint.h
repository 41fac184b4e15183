#pragma once

#include <filesystem>
#include <optional>

#include "lockstep/dist/ddp/replicated.h"
#include "lockstep/dist/trainer/base_weights.h"
#include "lockstep/nn/optim.h"
#include "lockstep/tensor/safetensors.h"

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
  BaseWeights base = {};         // Left out of the file.

  // Makes the file's folder. Throws InputError if a save is bound to fail.
  void prepare() const;
  void write(const RunPosition& position) const;
  // Nothing if there is no file. Throws InputError before changing anything if it is damaged or its
  // definition differs.
  std::optional<RunPosition> read() const;
  // 0 if there is no file.
  int64_t read_step() const;

  // The file's bytes, for one rank to hand to another. These two are not collective.
  std::string pack(const RunPosition& position) const;
  RunPosition unpack(std::string_view bytes) const;
};

}  // namespace lockstep::dist::detail
