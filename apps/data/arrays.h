#pragma once

#include "apps/data/table/notices.h"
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

// Refuses NaN and infinity, naming the row. `name` is "x" or "y".
void require_finite(const StoredArray& array, std::string_view name, const std::string& path);
// Refuses integers that seem to be amounts, such as prices, and tells of classes that never occur.
void require_plausible_classes(const StoredArray& labels, int64_t classes, const std::string& path,
                               table::Notices& notices);
// Tells if the numbers are so large that training on them as they are will hardly work.
void tell_of_large_targets(const StoredArray& y, const std::string& path, table::Notices& notices);

}  // namespace lockstep::apps
