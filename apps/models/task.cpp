#include "apps/models/task.h"

#include "apps/cli/refuse.h"
#include "apps/data/source.h"
#include "apps/models/models.h"
#include "apps/models/resnet/weights.h"
#include "lockstep/autograd/ops.h"
#include "lockstep/dist/settings.h"
#include "lockstep/kernels/log.h"
#include "lockstep/tensor/safetensors.h"

namespace lockstep::apps {
namespace {

// On a table's standardized columns, the squared error oscillates at the mlp's usual rate.
constexpr double kMlpRegressionRate = 0.01;

// With --epochs auto. A few hundred rows make too few batches of the usual size for SGD.
constexpr int64_t kSmallTableRows = 20'000, kSmallTableBatch = 32;
constexpr double kSmallTableRate = 0.001;

struct BuiltInModel {
  int64_t width = 0, layers = 0, channels = 0;
  Recipe recipe;
  Problem synthetic;
  int64_t image_size = 0;  // 0 if it takes no pictures.
};

BuiltInModel built_in_model(const std::string& name) {
  const Problem images{.input = {1, 28, 28}, .outputs = 10, .classifies = true};
  if (name == "toy") {
    return {.width = 10,
            .layers = 1,
            .recipe = {.batch = 40,
                       .bench_rows = 20,
                       .exact_micro_batch = 256,
                       .optimizer = "sgd",
                       .lr = 0.001},
            .synthetic = {.input = {10}, .outputs = 5}};
  }
  if (name == "mlp") {
    return {.width = 512,
            .layers = 2,
            .recipe = {.batch = 128,
                       .bench_rows = 64,
                       .exact_micro_batch = 256,
                       .optimizer = "sgd",
                       .lr = 0.05,
                       .momentum = 0.9},
            .synthetic = images};
  }
  if (name == "resnet") {
    return {.width = 64,
            .layers = 18,
            .recipe = {.batch = 64,
                       .bench_rows = 32,
                       .exact_micro_batch = 32,
                       .optimizer = "sgd",
                       .lr = 0.01,
                       .momentum = 0.9},
            .synthetic = {.input = {3, 32, 32}, .outputs = 10, .classifies = true},
            .image_size = 224};
  }
  return {.width = 128,
          .layers = 1,
          .channels = 32,
          .recipe = {.batch = 128,
                     .bench_rows = 64,
                     .exact_micro_batch = 64,
                     .optimizer = "adamw",
                     .lr = 0.001},
          .synthetic = images,
          .image_size = 32};
}

void refuse_foreign_flags(const TaskOptions& options) {
  const auto refuse_if = [&](bool misplaced, const char* flag, const char* owners) {
    if (misplaced) refuse("{} is for {}, not {}", flag, owners, options.model);
  };
  refuse_if(options.heads.has_value(), "--heads", "gpt and llama");
  refuse_if(options.kv_heads.has_value(), "--kv-heads", "llama");
  refuse_if(options.lora != TaskOptions::Lora{}, "--lora", "gpt and llama");
  refuse_if(options.context.has_value(), "--context", "gpt and llama");
  refuse_if(options.recompute && options.model != "resnet", "--recompute", "gpt, llama and resnet");
  refuse_if(options.layers && options.model != "mlp", "--layers", "mlp, gpt and llama");
  refuse_if(options.channels && options.model != "cnn", "--channels", "cnn");
}

void refuse_image_flags(const TaskOptions& options) {
  if (options.model == "resnet") return;
  if (options.depth || options.norm_group)
    refuse("{} is for resnet, not {}", options.depth ? "--depth" : "--bn-group", options.model);
  if (options.model != "cnn" && (options.image_size || options.augment != "none"))
    refuse("--image-size and --augment are for resnet and cnn, not {}", options.model);
}

// Its depth and width are those of the weights.
std::unique_ptr<nn::Layer> resnet_from_weights(ModelSpec& spec, const Source& source,
                                               const TaskOptions& options) {
  const ResNetWeights weights(options.init);
  const auto follow = [&](const char* flag, std::optional<int64_t> given, int64_t found) {
    if (given.value_or(found) != found)
      refuse("{} is {}, but that of {} is {}", flag, *given, options.init.string(), found);
    return found;
  };
  spec.layers = follow("--depth", options.depth, weights.spec().layers);
  spec.width = follow("--width", options.width, weights.spec().width);
  spec.will_be_loaded = true;
  std::unique_ptr<nn::Layer> model = make_model(spec);
  const auto classes = source.pictures ? source.pictures->classes : std::vector<std::string>();
  for (const std::string& notice : weights.load_into(*model, classes)) {
    if (dist::read_settings().rank == 0) log_notice(notice);
  }
  return model;
}

void start_from(nn::Module& model, std::filesystem::path path) {
  if (std::filesystem::is_directory(path)) path /= "model.safetensors";
  const std::optional<NamedTensors> saved = weights_in_checkpoint(path);
  load_starting_weights(model, saved ? *saved : load_safetensors(path).tensors, path);
}

// The mean squared error of always predicting each output's mean.
double variance_of_targets(const std::shared_ptr<const nn::Dataset>& samples) {
  std::vector<double> means;
  double rows = 0, squares = 0;
  for (const nn::Batch& batch : nn::DataLoader(samples, {.batch_size = 256, .shuffle = false})) {
    const std::vector<float> y = batch["y"].to_vector();
    means.resize(y.size() / batch.rows);
    for (size_t i = 0; i < y.size(); ++i) {  // Welford's method.
      double& mean = means[i % means.size()];
      rows += i % means.size() == 0;
      const double change = y[i] - mean;
      mean += change / rows;
      squares += change * (y[i] - mean);
    }
  }
  return squares / rows / static_cast<double>(means.size());
}

// Learns "y" from "x": classes by cross-entropy, numbers by the mean squared error.
class SupervisedTask : public Task {
 public:
  explicit SupervisedTask(const TaskOptions& options) {
    BuiltInModel defaults = built_in_model(options.model);
    if (const auto side = options.image_size)
      defaults.synthetic.input = {defaults.synthetic.input[0], *side, *side};
    source_ = load_source({.data = options.data,
                           .test_data = options.test_data,
                           .target = options.target,
                           .seed = options.seed,
                           .synthetic = defaults.synthetic,
                           .quiet = dist::read_settings().rank != 0,
                           .table = options.table,
                           .init = options.init,
                           .reading = options.reading,
                           .needs_test = options.until_best,
                           .usual_image_size = defaults.image_size,
                           .image_size = options.image_size,
                           .augment = options.augment});
    spec_ = {.name = options.model,
             .input = source_.input,
             .outputs = source_.outputs,
             .classifies = source_.classifies,
             .width = options.width.value_or(defaults.width),
             .layers = options.depth.value_or(options.layers.value_or(defaults.layers)),
             .channels = options.channels.value_or(defaults.channels),
             .dropout = options.dropout,
             .norm_group = options.norm_group.value_or(ModelSpec().norm_group),
             .recompute = options.recompute};
    if (spec_.name == "resnet" && !options.init.empty()) {
      model_ = resnet_from_weights(spec_, source_, options);
    } else {
      model_ = make_model(spec_);
      if (!options.init.empty()) start_from(*model_, options.init);
    }
    recipe = defaults.recipe;
    if (spec_.name == "resnet") recipe.granule = spec_.norm_group;
    if (spec_.name == "mlp" && !spec_.classifies && !source_.schema.empty())
      recipe.lr = kMlpRegressionRate;
    const bool is_small_table = !source_.schema.empty() && source_.train->size() <= kSmallTableRows;
    if (options.until_best && is_small_table) {
      recipe.batch = kSmallTableBatch;
      recipe.optimizer = "adamw";
      recipe.lr = kSmallTableRate;
    }
    if (!spec_.classifies && source_.test) {
      target_scale = source_.target_scale;
      test_variance = variance_of_targets(source_.test);
    }
    train_set = source_.train;
    test_set = source_.test;
    description = describe(spec_);
    if (!source_.pictures) return;
    source_.pictures->architecture = architecture_of(spec_);
    recipe.decodes = true;
    description += fmt::format(" on pictures({}, augment={})",
                               source_.pictures->preprocessing.describe(), options.augment);
  }

  nn::Module& model() override { return *model_; }

  dist::Loss loss(const nn::Batch& batch) override {
    return {mean_loss((*model_)(batch["x"]), batch["y"]), batch.rows};
  }

  dist::Totals measure(const nn::Batch& batch) override {
    const Tensor outputs = (*model_)(batch["x"]);
    const auto rows = static_cast<double>(batch.rows);
    dist::Totals totals{{"weight", rows},
                        {"loss", rows * mean_loss(outputs, batch["y"]).item<double>()}};
    if (spec_.classifies)
      totals["correct"] = sum(eq(argmax(outputs, 1), batch["y"])).item<double>();
    return totals;
  }

  void save(const std::filesystem::path& folder) override {
    source_.save(folder);
    save_model(folder, spec_, *model_);
  }

 private:
  Tensor mean_loss(const Tensor& outputs, const Tensor& y) const {
    return spec_.classifies ? cross_entropy(outputs, y) : mse_loss(outputs, y);
  }

  Source source_;
  ModelSpec spec_;
  std::unique_ptr<nn::Layer> model_;
};

}  // namespace

std::optional<NamedTensors> weights_in_checkpoint(const std::filesystem::path& path) {
  constexpr std::string_view kPrefix = "model.";
  std::error_code absent;
  if (!std::filesystem::is_regular_file(path, absent)) return std::nullopt;
  const Safetensors file = load_safetensors(path);
  if (!file.metadata.contains("checkpoint_version")) return std::nullopt;
  NamedTensors weights;
  for (const auto& [name, value] : file.tensors) {
    if (name.starts_with(kPrefix)) weights.set(name.substr(kPrefix.size()), value);
  }
  return weights;
}

void load_starting_weights(nn::Module& model, const NamedTensors& weights,
                           const std::filesystem::path& init) {
  try {
    model.load_state_dict(weights);
  } catch (const Error& error) {
    refuse("--init {}: {}", init.string(), error.what());
  }
}

std::unique_ptr<Task> make_task(const TaskOptions& options) {
  manual_seed(options.seed);
  refuse_image_flags(options);
  if (std::error_code absent; !options.init.empty() && !exists(options.init, absent)) {
    refuse(
        "--init {0}: no such file or folder. If it is a model on the Hugging Face Hub, fetch it "
        "first: hf download {0} --local-dir FOLDER",
        options.init.string());
  }
  if (options.model == "gpt" || options.model == "llama") return make_language_task(options);
  refuse_foreign_flags(options);
  return std::make_unique<SupervisedTask>(options);
}

}  // namespace lockstep::apps
