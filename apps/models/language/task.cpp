// `lockstep train gpt` and `llama`.
#include "apps/models/task.h"

#include <algorithm>

#include "apps/cli/refuse.h"
#include "apps/data/encoding.h"
#include "apps/data/text/json_lines.h"
#include "apps/data/text/text_data.h"
#include "apps/models/language/family.h"
#include "apps/models/language/folder.h"
#include "apps/models/language/weights.h"
#include "lockstep/dist/settings.h"
#include "lockstep/kernels/log.h"
#include "lockstep/kernels/os.h"

namespace lockstep::apps {
namespace {

namespace fs = std::filesystem;

constexpr double kNewModelRate = 1e-3, kFineTuningRate = 5e-5, kAdapterRate = 2e-4;
// Batches of JSON lines are only as long as their longest row, so a long limit costs little.
constexpr int64_t kTextWindow = 128, kLineWindow = 512;

void tell_on_rank_zero(const std::string& text) {
  if (!text.empty() && dist::read_settings().rank == 0) log_notice(text);
}

LanguageSettings settings_from_flags(const TaskOptions& options) {
  LanguageConfig config;
  config.family = options.model == "gpt" ? LanguageFamily::gpt : LanguageFamily::llama;
  config.context = options.context.value_or(config.context);
  config.width = options.width.value_or(config.width);
  config.heads = options.heads.value_or(config.heads);
  config.layers = options.layers.value_or(config.layers);
  if (config.heads < 1 || config.width % config.heads != 0) {
    refuse("{}'s width, {}, must be a multiple of its number of heads, {}", options.model,
           config.width, config.heads);
  }
  config.kv_heads = options.kv_heads.value_or(config.heads / (config.heads % 2 == 0 ? 2 : 1));
  config.depth = config.width / config.heads;
  config.hidden = (config.width - 1) / 24 * 64 + 64;  // 8/3 of the width, in whole 64s.
  return {.config = config, .tokenizer = Tokenizer()};
}

// Empty unless --init is a folder, or the model.safetensors of one: weights alone do not tell the
// number of heads.
fs::path language_folder_of(const fs::path& init) {
  if (fs::is_directory(init)) return init;
  const fs::path folder = init.has_parent_path() ? init.parent_path() : ".";
  const bool described =
      (init.filename() == "model.safetensors" && fs::exists(folder / "config.json")) ||
      (init.filename() == "adapter_model.safetensors" && holds_adapter(folder));
  return described ? folder : fs::path();
}

template <class Value>
void require_as_in_folder(const char* flag, const std::optional<Value>& asked, const Value& found,
                          const TaskOptions& options) {
  if (asked.value_or(found) == found) return;
  refuse("{} {} contradicts the model in {}, which has {}. Leave the flag out", flag, *asked,
         options.init.string(), found);
}

// The folder decides the sizes. --context may still choose a shorter window to train on.
LanguageSettings settings_from_folder(const fs::path& folder, const TaskOptions& options) {
  LanguageSettings settings = read_language_settings(folder);
  const LanguageConfig& config = settings.config;
  if (const char* family = rules_of(config.family).name; options.model != family)
    refuse("{0} holds a {1}: use `lockstep train {1}`", options.init.string(), family);
  require_as_in_folder("--width", options.width, config.width, options);
  require_as_in_folder("--heads", options.heads, config.heads, options);
  require_as_in_folder("--kv-heads", options.kv_heads, config.kv_heads, options);
  require_as_in_folder("--layers", options.layers, config.layers, options);
  if (const int64_t asked = options.context.value_or(1); asked < 1 || asked > config.context) {
    refuse("--context must be from 1 to {} for the model in {}, but is {}", config.context,
           options.init.string(), asked);
  }
  return settings;
}

std::vector<std::string> split_at_commas(std::string_view list) {
  std::vector<std::string> names;
  for (size_t at = 0; !list.empty() && at <= list.size();) {
    const std::string_view name = list.substr(at, list.find(',', at) - at);
    names.emplace_back(name.substr(std::min(name.find_first_not_of(' '), name.size())));
    at += name.size() + 1;
  }
  return names;
}

// The one that --init holds, or else a new one if --lora asks.
std::optional<Adapter> choose_adapter(const LanguageSettings& settings,
                                      const TaskOptions& options) {
  const TaskOptions::Lora& asked = options.lora;
  if (settings.adapter) {
    require_as_in_folder("--lora", asked.rank, settings.adapter->rank, options);
    require_as_in_folder("--lora-alpha", asked.alpha, settings.adapter->alpha, options);
    return settings.adapter;
  }
  if (!asked.rank && (asked.alpha || !asked.targets.empty()))
    refuse("--lora-alpha and --lora-targets go with --lora RANK");
  if (!asked.rank) return std::nullopt;
  if (options.init.empty())
    refuse("--lora freezes the model and trains adapters on it, so it needs --init");
  return Adapter{.rank = *asked.rank,
                 .alpha = asked.alpha.value_or(static_cast<double>(*asked.rank)),
                 .targets = split_at_commas(asked.targets),
                 .base = settings.folder.empty() ? options.init : settings.folder};
}

// The checkpoint and DIR/adapter are of no use without what they were trained on.
void require_base_to_survive(const Adapter& adapter, const TaskOptions& options) {
  std::error_code absent;
  for (const fs::path& start : {adapter.base, options.init}) {
    const fs::path folder = fs::is_directory(start) ? start : os::absolute(start).parent_path();
    if (fs::equivalent(folder, options.out, absent) ||
        fs::equivalent(folder, options.out / "adapter", absent)) {
      refuse("the run would replace {}, which its adapter needs. Choose another --out",
             start.string());
    }
  }
}

std::string describe_language_model(const LanguageConfig& config, int64_t window) {
  std::string sizes =
      fmt::format("vocabulary={}, context={}, window={}, width={}, heads={}", config.vocabulary,
                  config.context, window, config.width, config.heads);
  if (config.family == LanguageFamily::llama) {
    sizes += fmt::format(", kv_heads={}, hidden={}, theta={}", config.kv_heads, config.hidden,
                         config.rotary.theta);
    if (config.rotary.factor != 1) sizes += fmt::format(", stretch={}", config.rotary.factor);
  }
  return fmt::format("{}({}, layers={}, dropout={})", rules_of(config.family).name, sizes,
                     config.layers, config.dropout);
}

class LanguageTask : public Task {
 public:
  explicit LanguageTask(const TaskOptions& options) : options_(options) {
    const fs::path folder = language_folder_of(options.init);
    settings_ =
        folder.empty() ? settings_from_flags(options) : settings_from_folder(folder, options);
    settings_.adapter = choose_adapter(settings_, options);
    if (settings_.adapter) require_base_to_survive(*settings_.adapter, options);
    LanguageConfig& config = settings_.config;
    config.dropout = options.dropout;
    config.recompute = options.recompute;
    check_language_config(config);
    window_ = options.context.value_or(
        std::min(config.context, has_lines(options.data) ? kLineWindow : kTextWindow));
    open_data();
    open_model();

    recipe = {.batch = 16,
              .bench_rows = 8,
              .exact_micro_batch = 8,
              .optimizer = "adamw",
              .lr = fs::is_directory(options.init) ? kFineTuningRate : kNewModelRate};
    description = describe_language_model(config, window_);
    if (settings_.adapter) adapt();
  }

  nn::Module& model() override { return *model_; }

  dist::Loss loss(const nn::Batch& batch) override {
    const Tensor& next = batch["y"];
    const double weight = count_labels(next);
    return {cross_entropy((*model_)(batch["x"]), next), weight};
  }

  dist::Totals measure(const nn::Batch& batch) override {
    const Tensor& next = batch["y"];
    const Tensor logits = (*model_)(batch["x"]);
    return {{"weight", count_labels(next)},
            {"loss", cross_entropy(logits, next, {.reduction = Reduction::sum}).item<double>()},
            {"correct", sum(eq(argmax(logits, -1), next)).item<double>()}};
  }

  void save(const fs::path& folder) override {
    if (settings_.adapter) save_adapter(folder / "adapter", *model_, *settings_.adapter);
    write_language_settings(folder, settings_);
    save_language_weights(folder, *model_);
  }

 private:
  // Under the first rules every file was one long text.
  bool has_lines(const std::string& source) const {
    return is_json_lines(source) && !options_.reading.has_first_rules();
  }

  // Counting waits for the GPU, so it is done only where some labels may be ignored.
  double count_labels(const Tensor& labels) const {
    return ignores_labels_ ? sum(ne(labels, kIgnoredLabel)).item<double>()
                           : static_cast<double>(labels.numel());
  }

  void open_data() {
    const bool holds_out = options_.test_data.empty() && options_.table.holdout != 0;
    if (std::filesystem::path(options_.data).extension() == ".json") {
      tell_on_rank_zero(options_.data +
                        " is read as plain text, braces and keys included. For rows, save one "
                        "object a line, as .jsonl");
    }
    if (has_lines(options_.data)) {
      const std::shared_ptr<TextRows> rows = open_rows(options_.data);
      if (holds_out) test_set = rows->hold_out_tail(options_.until_best ? 1 : 0);
      train_set = rows;
    } else {
      const auto windows = open_windows(options_.data, holds_out ? 2 : 1);
      if (holds_out) test_set = std::make_shared<TokenWindows>(windows->hold_out_tail());
      train_set = windows;
    }
    if (has_lines(options_.test_data)) {
      test_set = open_rows(options_.test_data);
    } else if (!options_.test_data.empty()) {
      test_set = open_windows(options_.test_data, 1);
    }
    if (options_.init.empty() && settings_.config.vocabulary > settings_.tokenizer->size()) {
      settings_.tokenizer.reset();  // These tokens are not bytes, and their meaning is unknown.
    }
  }

  std::shared_ptr<TokenWindows> open_windows(const std::string& source, int64_t least) {
    const TokenSequence sequence =
        open_tokens(source, settings_.tokenizer, window_, options_.reading);
    make_room_for(sequence.vocabulary, source);
    return std::make_shared<TokenWindows>(sequence, window_, least);
  }

  std::shared_ptr<TextRows> open_rows(const std::string& source) {
    const Tokenizer& tokenizer = settings_.require_tokenizer();
    // No text has a zero byte, so a model of bytes can end with that.
    if (settings_.end_tokens.empty() && tokenizer.vocabulary() == Vocabulary::of_bytes())
      settings_.end_tokens = {0};
    if (settings_.end_tokens.empty()) {
      refuse(
          "each row of {} must end with the model's end token, but {} names none. Set "
          "eos_token_id in its config.json",
          source, options_.init.string());
    }
    const std::string& encoding = options_.reading.encoding;
    Bytes text = map_file(source);
    if (!encoding.empty() || !marked_encoding(text.view()).empty())
      text = to_utf8(text, source, encoding.empty() ? "UTF-8" : encoding);
    auto rows = std::make_shared<TextRows>(text.view(), source, tokenizer, settings_.end_tokens[0],
                                           window_);
    make_room_for(rows->vocabulary(), source);
    tell_on_rank_zero(rows->notice());
    ignores_labels_ = true;
    return rows;
  }

  // A new model's vocabulary grows to hold the tokens.
  void make_room_for(int64_t vocabulary, const std::string& source) {
    LanguageConfig& config = settings_.config;
    if (vocabulary > config.vocabulary && !options_.init.empty()) {
      refuse("{} holds token {}, but the vocabulary of {} has only {}", source, vocabulary - 1,
             options_.init.string(), config.vocabulary);
    }
    config.vocabulary = std::max(config.vocabulary, vocabulary);
    check_language_config(config);
  }

  void open_model() {
    const fs::path& init = options_.init;
    if (init.empty()) {
      model_ = make_language_model(settings_.config);
      model_->initialize();
    } else if (const std::optional<NamedTensors> saved = weights_in_checkpoint(init)) {
      if (!saved->empty() && saved->begin()->first.find(".lora_") != std::string::npos)
        refuse("{} holds only adapters. Give --init the run's folder, or its adapter/",
               init.string());
      model_ = make_language_model(settings_.config);
      load_starting_weights(*model_, *saved, init);
    } else {
      model_ = load_language_weights(settings_.config,
                                     settings_.folder.empty() ? init : settings_.folder);
    }
  }

  void adapt() {
    const bool is_stored = !settings_.adapter->weights.empty();
    const Adapter& adapter = *(settings_.adapter = add_adapter(*model_, *settings_.adapter));
    if (is_stored && !options_.lora.targets.empty()) {
      std::vector<std::string> asked = split_at_commas(options_.lora.targets);
      std::sort(asked.begin(), asked.end());
      if (asked != adapter.targets) {
        refuse("--lora-targets contradicts the {} in {}. Leave the flag out", describe(adapter),
               options_.init.string());
      }
    }
    recipe.lr = kAdapterRate;
    description += " and " + describe(adapter);
    int64_t trained = 0;
    for (const Tensor& value : model_->parameters())
      trained += value.requires_grad() ? value.numel() : 0;
    tell_on_rank_zero(
        fmt::format("The adapters have {} parameters, and the rest are frozen", trained));
  }

  const TaskOptions options_;
  LanguageSettings settings_;
  int64_t window_ = 0;
  bool ignores_labels_ = false;
  std::unique_ptr<LanguageModel> model_;
};

}  // namespace

std::unique_ptr<Task> make_language_task(const TaskOptions& options) {
  if (options.channels) refuse("--channels is for cnn, not {}", options.model);
  if (options.kv_heads && options.model != "llama") refuse("--kv-heads is for llama, not gpt");
  if (!options.target.empty()) refuse("--target is for tables, and {} takes text", options.model);
  if (options.table.holdout.value_or(0) != 0)
    refuse("{} holds out the end of its data, or --test-data. --holdout can only be 0, for none",
           options.model);
  if (options.table != table::Options{.holdout = options.table.holdout})
    refuse("the flags for tables do not apply to {}", options.model);
  return std::make_unique<LanguageTask>(options);
}

}  // namespace lockstep::apps
