#pragma once

#include <filesystem>

#include "lockstep/nn/module.h"
#include "lockstep/nn/optim.h"
#include "lockstep/tensor/safetensors.h"

// The checkpoint file, as docs/checkpoints.md describes it. Nothing here knows of ranks.
namespace lockstep::dist::detail {

// Where a run has got to, beyond its tensors.
struct RunPosition {
  int64_t step = 0;
  int64_t batches = 0;  // Taken from the loader.
  int64_t non_finite_streak = 0;
};

void write_checkpoint(const std::filesystem::path& path, const nn::Module& model,
                      nn::Optimizer& optimizer, const Metadata& definition,
                      const RunPosition& position);

// Throws InputError before changing anything if the file is damaged or its definition differs.
RunPosition read_checkpoint(const std::filesystem::path& path, nn::Module& model,
                            nn::Optimizer& optimizer, const Metadata& definition);

}  // namespace lockstep::dist::detail
