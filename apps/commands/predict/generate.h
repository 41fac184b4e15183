#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "lockstep/kernels/device.h"

namespace lockstep::apps {

struct PromptOptions {
  std::string prompt;
  int64_t tokens = 100;    // The most to add. The model's end token stops it sooner.
  double temperature = 1;  // 0 takes the likeliest token.
  int64_t top_k = 0;       // Draws only from this many of the likeliest tokens; 0 for all.
  uint64_t seed = 0;
  Device device = Device::cpu;

  bool operator==(const PromptOptions&) const = default;
};

// Whether the folder is for continue_text, and not for predicting rows.
bool holds_gpt(const std::filesystem::path& folder);

// Prints the prompt, the model's continuation as it comes, and a newline.
void continue_text(const std::filesystem::path& folder, const PromptOptions& options);

}  // namespace lockstep::apps
