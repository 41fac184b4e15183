#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

// This process's GPU. Every function works in every build and on a machine with no driver, and none
// of them creates a CUDA context: only the first use of Device::cuda does.
namespace lockstep::gpu {

struct Card {
  int index = 0;  // Among those that CUDA_VISIBLE_DEVICES shows.
  std::string name;
  std::string uuid;    // "GPU-...": the same in every process, whatever the index.
  int capability = 0;  // 90 for compute capability 9.0.
  size_t memory_bytes = 0;
  std::string problem;  // Why this build cannot use the card; empty if it can.
};

struct Survey {
  std::vector<Card> cards;
  std::string problem;  // Why no card can be used; empty if one can.
  bool built_with_cuda = false;
  std::string driver_version;  // The newest CUDA that the driver runs; empty without a driver.
  std::string toolkit_version;
};

// Asks the driver once per process.
const Survey& survey();
inline bool available() { return survey().problem.empty(); }

// Makes this card the one that Device::cuda means, as rank setup does. Without a call it follows
// from a launcher's local rank, or is the first that works. Throws if the card cannot be used, or
// if the process already uses another.
void select(int index);
// Empty until a card is selected or used.
std::optional<int> selected();

// The cards on which the driver holds a context for this process, whoever created it.
std::vector<int> devices_with_context();
// What starting the GPU took beyond tensors: the context and our scratch memory. Zero before then.
// The driver counts per card, so the figure includes other processes that were on the card.
size_t context_bytes();

// A library that is loaded on first use. Asking loads it.
struct Library {
  std::string version;  // Empty if it cannot be loaded,
  std::string problem;  // and then why.
};
Library cublas();
Library nccl();

// Lets f32 matrix products round their operands to TF32 on tensor cores. Off unless this is called
// or LOCKSTEP_TF32=1 is set.
void allow_tf32(bool allowed);

}  // namespace lockstep::gpu
