#pragma once

#include "apps/data/table/table.h"
#include "lockstep/nn/data/idx.h"

// Data that is arrays already: IDX, npy and safetensors.
namespace lockstep::apps {

struct Arrays {
  nn::TensorDataset::Field x;  // With at least one row, and one dimension beside the rows.
  std::optional<StoredArray> y;
};

// False for a file that can only be a table, and for one that is not there.
bool holds_arrays(const std::filesystem::path& path);
// A folder of IDX files without a test split gives its training split instead.
Arrays open_arrays(const std::filesystem::path& path, nn::Split split, table::Notices& notices);

}  // namespace lockstep::apps
