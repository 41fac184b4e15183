#include "apps/models/task.h"

#include "apps/cli/refuse.h"
#include "apps/data/text/text_data.h"
#include "apps/models/gpt/folder.h"
#include "apps/models/gpt/weights.h"
#include "lockstep/tensor/safetensors.h"

namespace lockstep::apps {
namespace {

namespace fs = std::filesystem;

constexpr double kGptRate = 1e-3, kGptFineTuningRate = 5e-5;

GptSettings gpt_settings_from_flags(const TaskOptions& options) {
  GptConfig config;
  config.context = options.context.value_or(config.context);
  config.width = options.width.value_or(config.width);
  config.heads = options.heads.value_or(config.heads);
  config.layers = options.layers.value_or(config.layers);
  return {.config = config, .tokenizer = Tokenizer()};
}

// Empty unless --init is a folder, or the model.safetensors of one: weights alone do not tell the
// number of heads.
fs::path gpt_folder_of(const fs::path& init) {
  if (fs::is_directory(init)) return init;
  const fs::path folder = init.has_parent_path() ? init.parent_path() : ".";
  const bool described =
      init.filename() == "model.safetensors" && fs::exists(folder / "config.json");
  return described ? folder : fs::path();
}

// The folder decides the sizes. --context may still choose a shorter window to train on.
GptSettings gpt_settings_from_folder(const fs::path& folder, const TaskOptions& options) {
  GptSettings settings = read_gpt_settings(folder);
  const GptConfig& config = settings.config;
  const auto require = [&](const char* flag, std::optional<int64_t> asked, int64_t found) {
    if (asked.value_or(found) == found) return;
    refuse("{} {} contradicts the model in {}, which has {}. Leave the flag out", flag, *asked,
           options.init.string(), found);
  };
  require("--width", options.width, config.width);
  require("--heads", options.heads, config.heads);
  require("--layers", options.layers, config.layers);
  if (const int64_t asked = options.context.value_or(1); asked < 1 || asked > config.context) {
    refuse("--context must be from 1 to {} for the model in {}, but is {}", config.context,
           options.init.string(), asked);
  }
  return settings;
}

class GptTask : public Task {
 public:
  explicit GptTask(const TaskOptions& options) {
    const fs::path folder = gpt_folder_of(options.init);
    settings_ = folder.empty() ? gpt_settings_from_flags(options)
                               : gpt_settings_from_folder(folder, options);
    GptConfig& config = settings_.config;
    config.dropout = options.dropout;
    config.recompute = options.recompute;
    check_gpt_sizes(config);
    const int64_t window = options.context.value_or(std::min(config.context, GptConfig().context));
    open_data(options, window);

    if (options.init.empty()) {
      model_ = std::make_unique<Gpt>(config);
      model_->initialize();
    } else if (const std::optional<NamedTensors> saved = weights_in_checkpoint(options.init)) {
      model_ = std::make_unique<Gpt>(config);
      load_starting_weights(*model_, *saved, options.init);
    } else {
      model_ = load_gpt(config, options.init);
    }
    recipe = {.batch = 16,
              .bench_rows = 8,
              .exact_micro_batch = 8,
              .optimizer = "adamw",
              .lr = fs::is_directory(options.init) ? kGptFineTuningRate : kGptRate};
    description = fmt::format(
        "gpt(vocabulary={}, context={}, window={}, width={}, heads={}, layers={}, dropout={})",
        config.vocabulary, config.context, window, config.width, config.heads, config.layers,
        config.dropout);
  }

  nn::Module& model() override { return *model_; }

  dist::Loss loss(const nn::Batch& batch) override {
    const Tensor& next = batch["y"];
    return {cross_entropy((*model_)(batch["x"]), next), static_cast<double>(next.numel())};
  }

  dist::Totals measure(const nn::Batch& batch) override {
    const Tensor& next = batch["y"];
    const Tensor logits = (*model_)(batch["x"]);
    return {{"weight", static_cast<double>(next.numel())},
            {"loss", cross_entropy(logits, next, {.reduction = Reduction::sum}).item<double>()},
            {"correct", sum(eq(argmax(logits, -1), next)).item<double>()}};
  }

  void save(const fs::path& folder) override {
    write_gpt_settings(folder, settings_);
    save_safetensors(folder / "model.safetensors", hugging_face_weights(*model_));
  }

 private:
  void open_data(const TaskOptions& options, int64_t window) {
    const bool holds_out = options.test_data.empty();
    TokenWindows train(open_sequence(options.data, options, window), window, holds_out ? 2 : 1);
    test_set = std::make_shared<TokenWindows>(
        holds_out ? train.hold_out_tail()
                  : TokenWindows(open_sequence(options.test_data, options, window), window));
    train_set = std::make_shared<TokenWindows>(train);
    if (options.init.empty() && settings_.config.vocabulary > settings_.tokenizer->size()) {
      settings_.tokenizer.reset();  // These tokens are not bytes, and their meaning is unknown.
    }
  }

  // A new model's vocabulary grows to hold the tokens.
  TokenSequence open_sequence(const std::string& source, const TaskOptions& options,
                              int64_t window) {
    TokenSequence sequence = open_tokens(source, settings_.tokenizer, window);
    GptConfig& config = settings_.config;
    if (sequence.vocabulary > config.vocabulary && !options.init.empty()) {
      refuse("{} holds token {}, but the vocabulary of {} has only {}", source,
             sequence.vocabulary - 1, options.init.string(), config.vocabulary);
    }
    config.vocabulary = std::max(config.vocabulary, sequence.vocabulary);
    check_gpt_sizes(config);
    return sequence;
  }

  GptSettings settings_;
  std::unique_ptr<Gpt> model_;
};

}  // namespace

std::unique_ptr<Task> make_gpt_task(const TaskOptions& options) {
  if (options.channels) refuse("--channels is for cnn, not gpt");
  if (!options.target.empty()) refuse("--target is for tables, and gpt takes text");
  return std::make_unique<GptTask>(options);
}

}  // namespace lockstep::apps
