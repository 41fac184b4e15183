#include "apps/commands/predict/rows.h"

#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstring>

#include "apps/cli/refuse.h"
#include "apps/data/arrays.h"
#include "apps/data/table/encode.h"
#include "apps/data/table/text.h"
#include "apps/models/models.h"
#include "lockstep/autograd/autograd.h"
#include "lockstep/autograd/ops.h"
#include "lockstep/kernels/log.h"
#include "lockstep/nn/data/loader.h"

namespace lockstep::apps {
namespace {

constexpr int64_t kRowsPerPrediction = 256;

// The rows to predict, and how to speak of the model's outputs.
struct Question {
  std::shared_ptr<const nn::Dataset> rows;
  table::Column target;
  std::optional<table::Table> table;
  std::vector<size_t> kept;
};

Question question_from_table(const std::filesystem::path& schema_path, const ModelSpec& spec,
                             const RowOptions& options) {
  const auto schema = table::Schema::from_json(map_file(schema_path).view(), schema_path.string());
  if (schema.inputs() != spec.input.numel() || schema.target.width() != spec.outputs ||
      schema.target.is_category() != spec.classifies)
    refuse("{} does not belong to the model beside it, {}", schema_path.string(), describe(spec));
  if (holds_arrays(options.data))
    refuse("the model was trained on a table, but {} is not one", options.data);

  table::Notices notices;
  Question question{nullptr, schema.target};
  question.table.emplace(map_file(options.data), options.data, schema.feature_names(), notices);
  for (const std::string& name : options.keep)
    question.kept.push_back(question.table->column_named(name, "--keep"));
  question.rows = table::encode_table(*question.table, schema, false, options.decimal, notices);
  for (const std::string& notice : notices) log_notice(notice);
  return question;
}

Shape without_ones(const Shape& shape) {
  Shape rest;
  for (int64_t size : shape)
    if (size != 1) rest.push_back(size);
  return rest;
}

// [784] and [28, 28] fit [1, 28, 28], but [32, 32, 3] does not fit [3, 32, 32].
bool fits_input(const Shape& row, const Shape& input) {
  const Shape given = without_ones(row), wanted = without_ones(input);
  return row.numel() == input.numel() && (given == wanted || given.size() < 2 || wanted.size() < 2);
}

Question question_from_arrays(const ModelSpec& spec, const RowOptions& options) {
  if (!options.keep.empty()) refuse("--keep copies columns of a table, but the model takes arrays");
  if (spec.input.size() == 1 && std::filesystem::is_regular_file(options.data) &&
      !holds_arrays(options.data))
    refuse(
        "{} is not an IDX, npy or safetensors file. If the model was trained on a table, put its "
        "{} back beside model.safetensors",
        options.data, table::Schema::kFileName);
  table::Notices notices;
  const Arrays arrays = open_arrays(options.data, nn::Split::test, notices);
  for (const std::string& notice : notices) log_notice(notice);
  Shape row = arrays.x.values.shape();
  row.erase(0);
  if (!fits_input(row, spec.input))
    refuse("{}: the model takes rows of shape {}, but x has the shape {}, so its rows are {}",
           options.data, to_string(spec.input), to_string(arrays.x.values.shape()), to_string(row));

  Question question{std::make_shared<nn::TensorDataset>(std::vector{arrays.x}), {"prediction"}};
  if (spec.classifies) question.target.type = table::Column::Type::category;
  for (int64_t label = 0; spec.classifies && label < spec.outputs; ++label)
    question.target.categories.push_back(std::to_string(label));
  return question;
}

std::string kept_cells(const Question& question, int64_t row) {
  std::string cells;
  for (size_t column : question.kept)
    cells += table::csv_field(question.table->cell(row, column)) + ',';
  return cells;
}

std::string prediction_header(const Question& question, int64_t outputs, bool probabilities) {
  std::string line;
  for (size_t column : question.kept) line += table::csv_field(question.table->name(column)) + ',';
  const table::Column& target = question.target;
  if (target.is_category() || outputs == 1) {
    line += table::csv_field(target.name);
  } else {
    for (int64_t i = 0; i < outputs; ++i)
      line += fmt::format("{}{}_{}", i ? "," : "", target.name, i);
  }
  if (probabilities)
    for (const std::string& name : target.categories)
      line += ',' + table::csv_field("p(" + name + ")");
  return line + '\n';
}

// `values` are probabilities for classes, and standardised for numbers.
std::string prediction_cells(const table::Column& target, std::span<const float> values,
                             bool probabilities) {
  std::string cells;
  if (target.is_category()) {
    const auto best = std::max_element(values.begin(), values.end());
    cells = table::csv_field(std::isnan(*best) ? "" : target.categories[best - values.begin()]);
    if (!probabilities) return cells;
  }
  for (float value : values)
    cells += fmt::format("{}{:.9g}", cells.empty() ? "" : ",", value * target.scale + target.mean);
  return cells;
}

void print_predictions(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0)
    refuse<Error>("cannot write the predictions: {}", std::strerror(errno));
}

}  // namespace

void predict_rows(const std::filesystem::path& folder, const RowOptions& options) {
  const auto [spec, model] = load_model(folder);
  if (options.probabilities && !spec.classifies)
    refuse("--probabilities needs classes, but this model predicts numbers");
  const std::filesystem::path schema_path = folder / table::Schema::kFileName;
  const Question question = std::filesystem::exists(schema_path)
                                ? question_from_table(schema_path, spec, options)
                                : question_from_arrays(spec, options);
  model->to(options.device);
  print_predictions(prediction_header(question, spec.outputs, options.probabilities));

  const NoGrad no_grad;
  int64_t row = 0, not_numbers = 0;
  for (const nn::Batch& batch :
       nn::DataLoader(question.rows, {.batch_size = kRowsPerPrediction, .shuffle = false})) {
    Shape shape = spec.input;
    shape.insert(0, batch.rows);
    const Tensor outputs = (*model)(batch["x"].reshape(shape).to(options.device));
    const std::vector<float> values = (spec.classifies ? softmax(outputs) : outputs).to_vector();
    std::string lines;
    for (int64_t i = 0; i < batch.rows; ++i) {
      const auto of_row = std::span(values).subspan(i * spec.outputs, spec.outputs);
      not_numbers += std::isnan(of_row.front());
      lines += kept_cells(question, row++) +
               prediction_cells(question.target, of_row, options.probabilities) + '\n';
    }
    print_predictions(lines);
  }
  if (not_numbers > 0)
    log_notice(fmt::format("the model gave NaN for {}; is there a NaN in x or in the weights?",
                           table::counted(not_numbers, "row")));
}

}  // namespace lockstep::apps
