#include "apps/models/models.h"

#include <sstream>

#include "apps/cli/command.h"
#include "apps/cli/refuse.h"
#include "apps/models/cnn.h"
#include "apps/models/mlp.h"
#include "apps/models/resnet/model.h"
#include "apps/models/toy.h"
#include "lockstep/tensor/safetensors.h"

namespace lockstep::apps {
namespace {

constexpr int64_t kLargestModelSize = int64_t{1} << 24;  // Of any one size in a spec.
constexpr double kMostParameters = 2e9;
constexpr char kModelFormatVersion[] = "1";

void check_model_size(const char* what, int64_t size) {
  if (size < 1 || size > kLargestModelSize) {
    refuse("a model's {} must be from 1 to {}, but would be {}", what, kLargestModelSize, size);
  }
}

void check_images(const std::string& name, const Shape& input) {
  if (input.size() < 2 || input.size() > 3 ||
      std::min(image_shape(input)[1], image_shape(input)[2]) < Cnn::kSmallestSide) {
    refuse(
        "{2} takes images of [channels, height, width], or with up to 4 channels last, at least "
        "{0} by {0}, but a row of this data has shape {1}. Try mlp",
        Cnn::kSmallestSide, to_string(input), name);
  }
}

// Without the biases, and in floating point so that it cannot overflow.
double count_weights(const ModelSpec& spec) {
  const auto real = [](int64_t size) { return static_cast<double>(size); };
  const double width = real(spec.width), last_layer = width * real(spec.outputs);
  if (spec.name == "cnn") {
    const double channels = real(spec.channels);
    return 9 * channels * (2 * channels + real(image_shape(spec.input)[0])) +
           real(Cnn::pooled_features(spec)) * width + last_layer;
  }
  if (spec.name == "resnet") {
    const double per_squared_width = spec.layers == 18 ? 2724 : spec.layers == 34 ? 5190 : 5724;
    return width * (49 * real(image_shape(spec.input)[0]) + per_squared_width * width) +
           (spec.layers == 50 ? 32 : 8) * last_layer;
  }
  return real(spec.input.numel()) * width + real(spec.layers - 1) * width * width + last_layer;
}

void check_spec(const ModelSpec& spec) {
  if (spec.name != "toy" && spec.name != "mlp" && spec.name != "cnn" && spec.name != "resnet") {
    refuse("'{}' is none of the models toy, mlp, cnn and resnet", spec.name);
  }
  check_model_size("number of inputs", spec.input.numel());
  check_model_size("number of outputs", spec.outputs);
  check_model_size("width", spec.width);
  if (spec.name == "resnet" && spec.layers != 18 && spec.layers != 34 && spec.layers != 50)
    refuse("a resnet's depth is 18, 34 or 50, not {}", spec.layers);
  if (spec.layers < 1 || spec.layers > 1000)
    refuse("a model has 1 to 1000 hidden layers, not {}", spec.layers);
  if (spec.name == "cnn" || spec.name == "resnet") check_images(spec.name, spec.input);
  if (spec.name == "cnn") check_model_size("number of channels", spec.channels);
  if (count_weights(spec) > kMostParameters) {
    refuse("{} would have {:.3g} parameters, and the limit is {:.3g}", describe(spec),
           count_weights(spec), kMostParameters);
  }
}

ModelSpec read_spec(const Metadata& metadata) {
  const auto text = [&](const std::string& key) {
    const auto entry = metadata.find(key);
    if (entry == metadata.end()) {
      refuse("it does not say its '{}', so `lockstep train` did not write it", key);
    }
    return entry->second;
  };
  const auto size = [](const std::string& word) {
    return cli::parse_integer(word, 0, kLargestModelSize);
  };
  if (text("model_version") != kModelFormatVersion) {
    refuse("it has format version {:.20}, but this Lockstep reads version {}; use a newer one",
           text("model_version"), kModelFormatVersion);
  }
  ModelSpec spec{.name = text("model"),
                 .outputs = size(text("outputs")),
                 .classifies = text("predicts") == "classes",
                 .width = size(text("width")),
                 .layers = size(text("layers")),
                 .channels = size(text("channels")),
                 .will_be_loaded = true};
  std::istringstream sizes(text("input"));
  for (std::string word; sizes >> word;) spec.input.push_back(size(word));
  return spec;
}

}  // namespace

std::unique_ptr<nn::Layer> make_model(const ModelSpec& spec) {
  check_spec(spec);
  if (spec.name == "toy") return std::make_unique<Toy>(spec);
  if (spec.name == "mlp") return std::make_unique<Mlp>(spec);
  if (spec.name == "resnet") return std::make_unique<ResNet>(spec);
  return std::make_unique<Cnn>(spec);
}

std::string describe(const ModelSpec& spec) {
  std::string sizes = fmt::format("width={}", spec.width);
  if (spec.name == "mlp") sizes += fmt::format(", layers={}", spec.layers);
  if (spec.name == "cnn") sizes += fmt::format(", channels={}", spec.channels);
  if (spec.name == "resnet") sizes += fmt::format(", bn_group={}", spec.norm_group);
  return fmt::format("{}(input={}, {}={}, {}, dropout={})", architecture_of(spec),
                     to_string(spec.input), spec.classifies ? "classes" : "outputs", spec.outputs,
                     sizes, spec.dropout);
}

std::string architecture_of(const ModelSpec& spec) {
  return spec.name == "resnet" ? fmt::format("resnet{}", spec.layers) : spec.name;
}

void save_model(const std::filesystem::path& folder, const ModelSpec& spec,
                const nn::Module& model) {
  std::string input;
  for (int64_t size : spec.input) input += fmt::format("{}{}", input.empty() ? "" : " ", size);
  save_safetensors(folder / "model.safetensors", model.state_dict(),
                   {{"model_version", kModelFormatVersion},
                    {"model", spec.name},
                    {"input", input},
                    {"outputs", std::to_string(spec.outputs)},
                    {"predicts", spec.classifies ? "classes" : "numbers"},
                    {"width", std::to_string(spec.width)},
                    {"layers", std::to_string(spec.layers)},
                    {"channels", std::to_string(spec.channels)}});
}

SavedModel load_model(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "model.safetensors";
  const Safetensors file = load_safetensors(path);
  try {
    SavedModel saved{read_spec(file.metadata), nullptr};
    check_spec(saved.spec);
    int64_t stored = 0;
    for (const auto& [name, value] : file.tensors) stored += value.numel();
    if (count_weights(saved.spec) > static_cast<double>(stored)) {
      refuse("it holds {} numbers, too few for {}", stored, describe(saved.spec));
    }
    saved.model = make_model(saved.spec);
    saved.model->load_state_dict(file.tensors);
    saved.model->eval();
    return saved;
  } catch (const Error& error) {
    refuse("cannot use {}: {}", path.string(), error.what());
  }
}

}  // namespace lockstep::apps
