#include "apps/commands/predict/rows.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstring>

#include "apps/cli/refuse.h"
#include "apps/data/table/text.h"
#include "lockstep/kernels/log.h"

namespace lockstep::apps {
namespace {

std::string leading_cells(const std::vector<std::string>& keys) {
  std::string cells;
  for (const std::string& key : keys) cells += table::csv_field(key) + ',';
  return cells;
}

std::string prediction_header(const TrainedModel& model, bool probabilities) {
  const table::Column& target = model.target;
  std::string line;
  if (target.is_category() || model.numbers == 1) {
    line = table::csv_field(target.name);
  } else {
    for (int64_t i = 0; i < model.numbers; ++i)
      line += fmt::format("{}{}_{}", i ? "," : "", target.name, i);
  }
  if (probabilities)
    for (const std::string& name : target.categories)
      line += ',' + table::csv_field("p(" + name + ")");
  return line + '\n';
}

// An f32's nine, or more where the first digits are the same for every row, as in timestamps.
int digits_for(const table::Column& target) {
  const double shared = std::log10(std::max(1.0, std::abs(target.mean) / target.scale));
  return static_cast<int>(std::clamp(std::ceil(shared) + 7, 9.0, 17.0));
}

std::string prediction_cells(const table::Column& target, const Prediction& prediction,
                             bool probabilities) {
  std::string cells = target.is_category() ? table::csv_field(prediction.label) : "";
  if (target.is_category() && !probabilities) return cells;
  for (double value : prediction.values)
    cells += fmt::format("{}{:.{}g}", cells.empty() ? "" : ",", value, digits_for(target));
  return cells;
}

void print_predictions(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0)
    refuse<Error>("cannot write the predictions: {}", std::strerror(errno));
}

}  // namespace

void predict_rows(TrainedModel& model, const RowOptions& options) {
  if (options.probabilities && !model.target.is_category())
    refuse("--probabilities needs classes, but this model predicts numbers");
  const Inputs inputs = model.read(options.data, options);
  print_predictions(leading_cells(inputs.key_names) +
                    prediction_header(model, options.probabilities));

  int64_t not_numbers = 0;
  model.predict(inputs, [&](const std::vector<Prediction>& batch) {
    std::string lines;
    for (const Prediction& row : batch) {
      not_numbers += std::isnan(row.values.front());
      lines += leading_cells(row.keys) +
               prediction_cells(model.target, row, options.probabilities) + '\n';
    }
    print_predictions(lines);
  });
  if (not_numbers > 0)
    log_notice(fmt::format("the model gave NaN for {}; is an input unreadable or NaN, or a weight?",
                           table::counted(not_numbers, "row")));
}

}  // namespace lockstep::apps
