#include "apps/data/arrays.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "apps/cli/refuse.h"
#include "apps/data/table/text.h"
#include "lockstep/tensor/npy.h"
#include "lockstep/tensor/safetensors.h"

namespace lockstep::apps {
namespace {

namespace fs = std::filesystem;

enum class ArrayFormat : uint8_t { none, folder, safetensors, npy, idx };

// By content where it tells, and by name for a file that is too damaged to tell.
ArrayFormat array_format_of(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return ArrayFormat::folder;
  const std::string name = table::fold(path.filename().string());
  if (name.ends_with(".safetensors")) return ArrayFormat::safetensors;
  if (name.ends_with(".npy") || name.ends_with(".npz")) return ArrayFormat::npy;
  if (name.ends_with("-ubyte") || name.ends_with("-ubyte.gz")) return ArrayFormat::idx;
  if (!fs::is_regular_file(path, ignored)) return ArrayFormat::none;  // A pipe reads only once.

  const Bytes file = map_file(path);
  if (file.view().starts_with("\x93NUMPY")) return ArrayFormat::npy;
  if (file.view().starts_with({"\0\0\x08", 3})) return ArrayFormat::idx;
  const bool has_header = file.slice(4).view().starts_with({"\0\0\0\0{", 5});
  return has_header ? ArrayFormat::safetensors : ArrayFormat::none;
}

nn::TensorDataset::Field as_input(const StoredArray& x) { return {"x", x, DType::f32}; }

Arrays open_safetensors_data(const fs::path& path) {
  const std::map<std::string, StoredArray> arrays = open_safetensors(path);
  if (!arrays.contains("x"))
    refuse("{} has no tensor named \"x\"{}; data needs \"x\" and \"y\"", path.string(),
           arrays.empty() ? "" : " (its first is " + table::shown(arrays.begin()->first) + ")");
  return {as_input(arrays.at("x")),
          arrays.contains("y") ? std::optional(arrays.at("y")) : std::nullopt};
}

Arrays open_data_folder(const fs::path& folder, nn::Split split) {
  std::error_code ignored;
  if (fs::exists(folder / "x.npy", ignored))
    return {as_input(open_npy(folder / "x.npy")), fs::exists(folder / "y.npy", ignored)
                                                      ? std::optional(open_npy(folder / "y.npy"))
                                                      : std::nullopt};
  if (split == nn::Split::test && !nn::has_idx_split(folder, split)) split = nn::Split::train;
  if (!nn::has_idx_split(folder, split))
    refuse("{} is a folder, but has neither x.npy nor train-images-idx3-ubyte (gzipped or not)",
           folder.string());
  const auto dataset = nn::load_idx_dataset(folder, split);
  return {dataset->fields()[0], dataset->fields()[1].values};
}

Arrays open_any_arrays(const fs::path& path, nn::Split split) {
  switch (array_format_of(path)) {
    case ArrayFormat::folder:
      return open_data_folder(path, split);
    case ArrayFormat::npy:
      return {as_input(open_npy(path))};
    case ArrayFormat::idx:
      return {nn::idx_images(path)};
    case ArrayFormat::safetensors:
      return open_safetensors_data(path);
    case ArrayFormat::none:
      break;
  }
  map_file(path);  // Says why, if it cannot be read at all.
  refuse("{} is not an IDX, npy or safetensors file, but the model's training data was",
         path.string());
}

// Calls take(row, value) for each element, a few rows at a time, as the file may exceed memory.
template <class Element>
void for_each_element(const StoredArray& array, DType dtype, const auto& take) {
  const int64_t rows = array.shape()[0], width = array.shape().numel() / rows;
  const int64_t at_once = std::max<int64_t>(1, (1 << 16) / width);
  for (int64_t first = 0; first < rows; first += at_once) {
    const int64_t count = std::min(at_once, rows - first);
    const Tensor piece = array.row_range(first, count, dtype);
    const Element* element = piece.data<Element>();
    for (int64_t row = first; row < first + count; ++row)
      for (const Element* end = element + width; element != end; ++element) take(row, *element);
  }
}

}  // namespace

bool holds_arrays(const fs::path& path) { return array_format_of(path) != ArrayFormat::none; }

Arrays open_arrays(const fs::path& path, nn::Split split, table::Notices& notices) {
  Arrays arrays = open_any_arrays(path, split);
  StoredArray::Layout layout = arrays.x.values.layout();
  if (layout.shape.empty() || layout.shape.numel() == 0)
    refuse("{}: x has the shape {}, but needs at least one row of numbers", path.string(),
           to_string(layout.shape));
  if (layout.encoding == Encoding::u8 && arrays.x.divisor == 1)
    notices.push_back(path.string() +
                      ": x holds bytes, which are used as they are. Pixels train better, and match "
                      "IDX images, if they are saved as x.astype('float32') / 255");
  if (layout.shape.size() == 1) layout.shape.push_back(1);
  arrays.x.values = {layout, arrays.x.values.bytes()};
  return arrays;
}

void require_finite(const StoredArray& array, std::string_view name, const std::string& path) {
  if (!is_floating(array.dtype())) return;
  for_each_element<float>(array, DType::f32, [&](int64_t row, float value) {
    if (!std::isfinite(value))
      refuse(
          "{}: {} holds {} in row {}, counting from 0. Fill in or remove such rows, or save the "
          "data as a table, whose cells may be empty",
          path, name, std::isnan(value) ? "NaN" : "infinity, or a number beyond f32,", row);
  });
}

void require_plausible_classes(const StoredArray& labels, int64_t classes, const std::string& path,
                               table::Notices& notices) {
  constexpr int64_t kFewClasses = 20, kManyClasses = 100;
  if (classes <= kFewClasses) return;
  std::vector<bool> occurs(classes);
  for_each_element<int64_t>(labels, DType::i64,
                            [&](int64_t, int64_t label) { occurs[label] = true; });
  const int64_t used = std::count(occurs.begin(), occurs.end(), true), rows = labels.shape()[0];
  const std::string found =
      fmt::format("{}: y holds {} up to {} in {}", path, table::counted(used, "different integer"),
                  classes - 1, table::counted(rows, "row"));
  if (classes > kManyClasses && (2 * used < classes || 2 * used > rows))
    refuse(
        "{}, which look like amounts. Pass --task regress if they are, or --task classify if "
        "they are classes",
        found);
  if (used < classes || classes > kManyClasses)
    notices.push_back(found + ", taken as classes (--task regress predicts an amount)");
}

void tell_of_large_targets(const StoredArray& y, const std::string& path, table::Notices& notices) {
  constexpr float kLargeTarget = 1000;
  float largest = 0;
  for_each_element<float>(
      y, DType::f32, [&](int64_t, float value) { largest = std::max(largest, std::abs(value)); });
  if (largest > kLargeTarget)
    notices.push_back(fmt::format(
        "{}: y reaches {:g}, and is learned as it is, in f32. It trains better with its mean taken "
        "off and divided by its deviation, which is done for a table",
        path, largest));
}

}  // namespace lockstep::apps
