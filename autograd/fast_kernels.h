#pragma once

#include <string>
#include <vector>

namespace lockstep::gpu {

struct KernelCheck {
  std::string kernel;     // As LOCKSTEP_PLAIN_KERNELS spells it.
  std::string problem;    // Why the plain kernel takes its place; empty if the two agree.
  bool is_wrong = false;  // It ran, and they disagree.
};

// Compares each fast kernel with its plain one, on small cases on this process's card. That happens
// once in a process, here or before the kernel's first use. Starts the GPU, and loads its
// libraries.
std::vector<KernelCheck> check_fast_kernels();

}  // namespace lockstep::gpu
