#include "apps/data/source.h"

#include <algorithm>

#include "apps/cli/refuse.h"
#include "apps/data/arrays.h"
#include "apps/data/holdout.h"
#include "apps/data/synthetic.h"
#include "apps/data/table/encode.h"
#include "apps/data/table/text.h"

namespace lockstep::apps {
namespace {

constexpr int64_t kMostClasses = 100'000;

// One more than the largest label. Refuses any that is negative, or not below `limit`.
int64_t count_classes(const StoredArray& labels, int64_t limit, const std::string& path) {
  constexpr int64_t kLabelsAtOnce = 1 << 16;
  const int64_t rows = labels.shape()[0];
  int64_t classes = 2;
  for (int64_t first = 0; first < rows; first += kLabelsAtOnce) {
    const Tensor piece = labels.row_range(first, std::min(kLabelsAtOnce, rows - first), DType::i64);
    const int64_t* label = piece.data<int64_t>();
    for (int64_t i = 0; i < piece.numel(); ++i) {
      if (label[i] < 0 || label[i] >= limit)
        refuse("{}: the label in row {} is {}, which is out of range: classes are 0 to {}{}", path,
               first + i, label[i], limit - 1,
               limit == kMostClasses
                   ? " at most. To predict numbers, pass --task regress or save y as floats."
                   : "");
      classes = std::max(classes, label[i] + 1);
    }
  }
  return classes;
}

// Classes as [rows], and numbers as [rows, outputs].
StoredArray targets_of(const Arrays& arrays, bool as_numbers, const std::string& path) {
  if (!arrays.y)
    refuse(
        "{} has x but no y. Give a safetensors file with both, a folder with x.npy and y.npy, "
        "or a folder of IDX files.",
        path);
  StoredArray::Layout layout = arrays.y->layout();
  const Shape shape = layout.shape;
  const int64_t rows = arrays.x.values.shape()[0];
  if (shape.empty() || shape[0] != rows)
    refuse("{}: x has {} rows, but y has the shape {}", path, rows, to_string(shape));
  const int64_t width = shape.numel() / rows;
  const bool classes = !as_numbers && !is_floating(arrays.y->dtype());
  if (classes ? width != 1 : width == 0 || shape.size() > 2)
    refuse("{}: y is {}{}, but must be one integer class for each row, or floats [rows, outputs]",
           path, to_string(arrays.y->dtype()), to_string(shape));
  layout.shape = classes ? Shape{rows} : Shape{rows, width};
  return {layout, arrays.y->bytes()};
}

// Its rows are in `train`, whichever split they are. `training` is null unless this is test data.
Source read_array_source(const std::string& path, const Source* training,
                         const SourceOptions& options, table::Notices& notices) {
  const std::string& task = options.table.task;
  const Arrays arrays = open_arrays(path, training ? nn::Split::test : nn::Split::train, notices);
  const StoredArray y = targets_of(arrays, task == "regress", path);
  Source source{{arrays.x.values.shape()}};
  source.input.erase(0);
  source.classifies = task != "regress" && !is_floating(y.dtype());
  if (task == "classify" && !source.classifies)
    refuse("{}: y holds floats, but --task classify needs integers from 0", path);
  const int64_t limit = training && training->classifies ? training->outputs : kMostClasses;
  source.outputs = source.classifies ? count_classes(y, limit, path) : y.shape()[1];
  if (!options.reading.has_first_rules()) {
    require_finite(arrays.x.values, "x", path);
    require_finite(y, "y", path);
    if (!training && !source.classifies) tell_of_large_targets(y, path, notices);
    if (!training && source.classifies && task == "auto")
      require_plausible_classes(y, source.outputs, path, notices);
  }
  source.train = std::make_shared<nn::TensorDataset>(
      nn::TensorDataset({arrays.x, {"y", y, source.classifies ? DType::i64 : DType::f32}}));
  return source;
}

std::string describe_problem(const Problem& problem) {
  return fmt::format("rows of shape {} and {}", to_string(problem.input),
                     problem.classifies ? "classes" : fmt::format("{} outputs", problem.outputs));
}

void add_test_arrays(Source& source, const std::string& path, const SourceOptions& options,
                     table::Notices& notices) {
  const Source test = read_array_source(path, &source, options, notices);
  if (describe_problem(test) != describe_problem(source))
    refuse("{}: the test data has {}, but the training data has {}", path, describe_problem(test),
           describe_problem(source));
  source.test = test.train;
}

// Starting weights mean nothing under other statistics or another order of categories.
std::optional<table::Schema> schema_to_keep(const SourceOptions& options, table::Notices& notices) {
  const std::filesystem::path path = options.init / table::Schema::kFileName;
  std::error_code ignored;
  if (options.init.empty() || !std::filesystem::exists(path, ignored)) return std::nullopt;
  table::Schema schema = table::Schema::from_json(map_file(path).view(), path.string());
  if (!options.target.empty() && table::fold(options.target) != table::fold(schema.target.name))
    refuse(
        "--target is {}, but the run in {} predicts {}. To take only its weights, give --init "
        "its model.safetensors",
        table::shown(options.target), options.init.string(), table::shown(schema.target.name));
  notices.push_back("the columns, their scales and their categories are those of " + path.string());
  return schema;
}

table::TrainingData read_training_table(const SourceOptions& options, const table::Options& rules,
                                        table::Notices& notices) {
  std::optional<table::Schema> kept = schema_to_keep(options, notices);
  if (kept && !options.reading.encoding.empty()) kept->reading.encoding = options.reading.encoding;
  const table::Table cells(map_file(options.data), options.data,
                           {kept ? kept->target.name : options.target}, notices,
                           kept ? kept->reading : options.reading);
  return kept ? table::follow_schema(cells, *kept, rules, options.seed, notices)
              : table::learn_table(cells, options.target, rules, options.seed, notices);
}

Source read_table_source(const SourceOptions& options, table::Notices& notices) {
  table::Options rules = options.table;
  if (!options.test_data.empty()) rules.holdout = 0;
  const table::TrainingData data = read_training_table(options, rules, notices);
  const table::Schema& schema = data.schema;
  Source source{{{schema.inputs()}, schema.target.width(), schema.target.is_category()},
                data.train,
                data.test,
                schema.to_json(),
                schema.target.scale};
  if (!options.test_data.empty()) {
    if (holds_arrays(options.test_data))
      refuse("--data is a table, so --test-data must be one too, but {} is not", options.test_data);
    source.test = table::encode_table(table::open_like_training(options.test_data, schema, true,
                                                                options.reading.encoding, notices),
                                      schema, true, rules.decimal, notices);
  }
  return source;
}

void hold_out_arrays(Source& source, const SourceOptions& options, table::Notices& notices) {
  const std::optional<double> share = options.table.holdout;
  if (options.reading.has_first_rules() || (!share && (source.test || !options.needs_test))) return;
  source.test = hold_out(source.train, share.value_or(kUsualHoldout), options.seed);
  notices.push_back(fmt::format("{}: {} to train on, {} held out", options.data,
                                table::counted(source.train->size(), "row"),
                                source.test ? source.test->size() : 0));
}

Source read_source(const SourceOptions& options, table::Notices& notices) {
  if (options.data.empty()) refuse("--data must name a file, a folder, or the word synthetic");
  const bool synthetic = options.data == "synthetic";
  const bool has_pictures = !synthetic && holds_pictures(options.data);
  if (!has_pictures && (options.augment != "none" || (options.image_size && !synthetic)))
    refuse("--image-size and --augment are for folders of pictures, not for {}", options.data);
  if (!synthetic && !holds_arrays(options.data)) return read_table_source(options, notices);
  const table::Options for_arrays{.task = synthetic ? "auto" : options.table.task,
                                  .holdout = options.table.holdout};
  if (!options.target.empty() || options.table != for_arrays || !options.reading.encoding.empty())
    refuse("--target and the other flags for tables do not apply to {}", options.data);
  if (has_pictures) return read_picture_source(options, notices);

  Source source = synthetic ? make_synthetic(options.synthetic, options.seed)
                            : read_array_source(options.data, nullptr, options, notices);
  if (!options.test_data.empty()) {
    add_test_arrays(source, options.test_data, options, notices);
    return source;
  }
  if (!synthetic && nn::has_idx_split(options.data, nn::Split::test))
    add_test_arrays(source, options.data, options, notices);
  hold_out_arrays(source, options, notices);
  return source;
}

}  // namespace

Source load_source(const SourceOptions& options) {
  return table::telling(!options.quiet, [&](table::Notices& notices) {
    if (options.table.holdout.value_or(0) > 0 && !options.test_data.empty())
      notices.push_back("--holdout has no effect beside --test-data");
    return read_source(options, notices);
  });
}

void Source::save(const std::filesystem::path& folder) const {
  const std::filesystem::path path = folder / table::Schema::kFileName;
  const std::filesystem::path config = folder / pictures::Config::kFileName;
  std::error_code ignored;
  if (pictures) {
    write_file_atomically(config, pictures->to_json());
  } else if (pictures::holds_config(folder) &&
             map_file(config).view().find("\"pretrained_cfg\"") != std::string_view::npos) {
    std::filesystem::remove(config, ignored);  // An earlier run's, and not the user's own.
  }
  if (!schema.empty()) return write_file_atomically(path, schema);
  std::filesystem::remove(path, ignored);
}

}  // namespace lockstep::apps
