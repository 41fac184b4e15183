#include "apps/models/trained.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <span>

#include "apps/cli/refuse.h"
#include "apps/data/pictures/config.h"
#include "lockstep/autograd/autograd.h"
#include "lockstep/autograd/ops.h"
#include "lockstep/nn/data/loader.h"

namespace lockstep::apps {
namespace {

constexpr int64_t kRowsPerPrediction = 256;
constexpr int64_t kInputsPerPrediction = 1 << 22;  // Keeps the activations of pictures small.

std::unique_ptr<TrainedModel> open_run(const std::filesystem::path& folder) {
  if (holds_language_model(folder)) return load_language_model(folder);
  if (pictures::holds_config(folder)) return load_picture_model(folder);
  return load_row_model(folder);
}

int64_t rows_per_prediction(const nn::Dataset& rows) {
  Generator random;
  const int64_t inputs = std::max<int64_t>(rows.get(0, random)["x"].numel(), 1);
  return std::clamp<int64_t>(kInputsPerPrediction / inputs, 1, kRowsPerPrediction);
}

// `outputs` are probabilities for classes, and standardised for numbers.
Prediction interpret_outputs(const table::Column& target, std::span<const float> outputs) {
  Prediction prediction;
  for (float output : outputs) prediction.values.push_back(output * target.scale + target.mean);
  const auto best = std::max_element(outputs.begin(), outputs.end());
  if (target.is_category() && !std::isnan(*best))
    prediction.label = target.categories.at(best - outputs.begin());
  return prediction;
}

[[noreturn]] void refuse_rows_for_text() {
  refuse("this model continues text, and takes no rows: give it a prompt");
}

}  // namespace

std::vector<Prediction> TrainedModel::predict(const std::filesystem::path& data,
                                              const ReadOptions& options) {
  std::vector<Prediction> all;
  predict(read(data, options), [&](std::vector<Prediction> batch) {
    std::move(batch.begin(), batch.end(), std::back_inserter(all));
  });
  return all;
}

void TrainedModel::predict(const Inputs& inputs,
                           const std::function<void(std::vector<Prediction>)>& take) {
  const NoGrad no_grad;
  int64_t row = 0;
  for (const nn::Batch& batch : nn::DataLoader(
           inputs.rows, {.batch_size = rows_per_prediction(*inputs.rows), .shuffle = false})) {
    const Tensor outputs = forward(batch["x"].to(device));
    const std::vector<float> values =
        (target.is_category() ? softmax(outputs) : outputs).to_vector();
    const size_t width = values.size() / batch.rows;
    std::vector<Prediction> predictions;
    for (int64_t i = 0; i < batch.rows; ++i, ++row) {
      predictions.push_back(interpret_outputs(target, std::span(values).subspan(i * width, width)));
      for (size_t column = 0; column < inputs.key_names.size(); ++column)
        predictions.back().keys.push_back(inputs.key(row, column));
    }
    take(std::move(predictions));
  }
}

std::string TrainedModel::generate(const PromptOptions& options) {
  std::string text;
  stream(options, [&](std::string_view bytes) { text += bytes; });
  return text;
}

Inputs TrainedModel::read(const std::filesystem::path&, const ReadOptions&) const {
  refuse_rows_for_text();
}

Tensor TrainedModel::forward(const Tensor&) { refuse_rows_for_text(); }

void TrainedModel::stream(const PromptOptions&, const TextSink&) {
  refuse("this model predicts from rows, and continues no text");
}

std::unique_ptr<TrainedModel> load_run(const std::filesystem::path& folder, Device device) {
  if (!std::filesystem::is_directory(folder))
    refuse("{} is not a folder; give the --out folder of `lockstep train`", folder.string());
  std::unique_ptr<TrainedModel> model = open_run(folder);
  model->device = device;
  model->module().to(device);
  model->module().eval();
  return model;
}

}  // namespace lockstep::apps
