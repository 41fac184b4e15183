#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "apps/data/table/schema.h"
#include "lockstep/nn/data/dataset.h"
#include "lockstep/nn/module.h"

// A finished run, with all that turns a user's files into its inputs and its outputs into answers.
namespace lockstep::apps {

struct ReadOptions {
  std::vector<std::string> keep;  // Columns of a table to copy into Prediction::keys.
  std::string decimal = "auto";   // Or point, or comma.
  std::string encoding;           // Empty: as in training.

  bool operator==(const ReadOptions&) const = default;
};

// Rows as the model takes them.
struct Inputs {
  std::shared_ptr<const nn::Dataset> rows;  // Each has an "x".
  std::vector<std::string> key_names;       // What tells the rows apart: kept columns, or "file".
  std::function<std::string(int64_t row, size_t column)> key;
};

struct Prediction {
  std::vector<std::string> keys;
  std::string label;  // The likeliest class. Empty for numbers, and where the model gave NaN.
  std::vector<double> values;  // Each class's probability, or numbers in the target's own scale.
};

struct PromptOptions {
  std::string prompt;
  int64_t tokens = 100;    // The most to add. The model's end token stops it sooner.
  double temperature = 1;  // 0 takes the likeliest token.
  int64_t top_k = 0;       // Draws only from this many of the likeliest tokens; 0 for all.
  uint64_t seed = 0;

  bool operator==(const PromptOptions&) const = default;
};

// Gets each new token's bytes, which may end inside a character.
using TextSink = std::function<void(std::string_view bytes)>;

// A model of rows overrides `read` and `forward`, and a language model `stream`. The others throw
// InputError.
class TrainedModel {
 public:
  virtual ~TrainedModel() = default;

  // One for each row of a table or an array, or for each picture, in order.
  std::vector<Prediction> predict(const std::filesystem::path& data,
                                  const ReadOptions& options = {});
  // The same, a batch at a time.
  void predict(const Inputs& inputs, const std::function<void(std::vector<Prediction>)>& take);
  // What follows the prompt.
  std::string generate(const PromptOptions& options);

  virtual nn::Module& module() = 0;
  virtual Inputs read(const std::filesystem::path& data, const ReadOptions& options) const;
  // From a batch's "x", on `device`, to logits or standardised numbers: [rows, outputs].
  virtual Tensor forward(const Tensor& x);
  virtual void stream(const PromptOptions& options, const TextSink& sink);

  table::Column target;  // Its name, and its classes or its mean and scale.
  int64_t numbers = 1;   // How many a prediction has, unless the target is a class.
  Device device = Device::cpu;
};

// Opens the --out folder of `lockstep train`, or a Hugging Face folder, in eval mode. Throws
// InputError. How later files are read is told in notices.
std::unique_ptr<TrainedModel> load_run(const std::filesystem::path& folder,
                                       Device device = Device::cpu);

// Whether the folder's model continues text, and takes no rows.
bool holds_language_model(const std::filesystem::path& folder);

// What load_run calls: for tables and arrays, for pictures, and for text.
std::unique_ptr<TrainedModel> load_row_model(const std::filesystem::path& folder);
std::unique_ptr<TrainedModel> load_picture_model(const std::filesystem::path& folder);
std::unique_ptr<TrainedModel> load_language_model(const std::filesystem::path& folder);

}  // namespace lockstep::apps
