#pragma once

#include <string>

#include "lockstep/kernels/device.h"

// A fast kernel is used only after it has agreed with its plain one, in this process.
namespace lockstep::fast {

enum class Kernel : uint8_t { product, activation, layer_norm, cross_entropy, attention, conv };
constexpr const char* kKernelNames[] = {"product",       "activation", "layer_norm",
                                        "cross_entropy", "attention",  "conv"};

// On the GPU. The first call checks the kernel, and gives a notice if it cannot be used.
bool is_usable(Kernel kernel);
// The same with no notice. Empty if it can be used.
const std::string& problem_with(Kernel kernel);
// For good. Returns the notice to give, or nothing if it was off already.
std::string turn_off(Kernel kernel, const std::string& reason);
// Passes on whether a library took a case. A check must not pass because the plain kernel ran.
bool note_taken(bool taken);

// Whether ops on this device give bf16 activations now.
bool keeps_bf16(Device device);

}  // namespace lockstep::fast
