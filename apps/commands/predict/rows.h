#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "lockstep/kernels/device.h"

namespace lockstep::apps {

struct RowOptions {
  std::string data;
  std::vector<std::string> keep;  // Columns of a table to copy in front of the prediction.
  bool probabilities = false;
  std::string decimal = "auto";
  Device device = Device::cpu;

  bool operator==(const RowOptions&) const = default;
};

// Prints a header and one line of CSV for each row of the data, in the data's order.
void predict_rows(const std::filesystem::path& folder, const RowOptions& options);

}  // namespace lockstep::apps
