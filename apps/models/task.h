#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "apps/data/reading.h"
#include "apps/data/table/options.h"
#include "lockstep/dist/trainer.h"

// What `lockstep train` and `lockstep bench step` need to know about a built-in model.
namespace lockstep::apps {

// The flags that choose a model and its data. A size that is not given has the model's default.
struct TaskOptions {
  std::string model;      // toy, mlp, cnn, resnet, gpt or llama.
  std::string data;       // A path, or "synthetic".
  std::string test_data;  // These three may be empty.
  std::string target;
  std::filesystem::path init;
  uint64_t seed = 0;
  double dropout = 0;
  std::optional<int64_t> width;                   // All models.
  std::optional<int64_t> channels;                // cnn.
  std::optional<int64_t> layers, heads, context;  // gpt and llama; `layers` for mlp too.
  table::Options table;
  bool recompute = false;  // gpt, llama and resnet.
  Reading reading;
  bool until_best = false;                   // --epochs auto, which needs held-out data.
  std::optional<int64_t> depth, norm_group;  // resnet.
  std::optional<int64_t> image_size;         // These two are for resnet and cnn.
  std::string augment = "none";
  std::optional<int64_t> workers;   // The loader's.
  std::optional<int64_t> kv_heads;  // llama.
  struct Lora {
    std::optional<int64_t> rank;
    std::optional<double> alpha;
    std::string targets;  // With commas between them.
    bool operator==(const Lora&) const = default;
  } lora;
  std::filesystem::path out;  // Where `save` will write, if anywhere.
};

// How a model is trained where the flags are silent.
struct Recipe {
  int64_t batch = 0;              // Global.
  int64_t bench_rows = 0;         // Per rank, in `bench step`.
  int64_t exact_micro_batch = 0;  // The cap on exact mode's default.
  std::string optimizer;          // sgd, adam or adamw.
  double lr = 0;
  double momentum = 0;
  int64_t granule = 1;   // The rows that BatchNorm keeps together.
  bool decodes = false;  // Loading is work enough for threads of its own.
};

// A model with its starting weights, its data and its loss. Every rank makes one.
class Task {
 public:
  virtual ~Task() = default;

  virtual nn::Module& model() = 0;
  virtual dist::Loss loss(const nn::Batch& batch) = 0;
  // Sums over a held-out batch: "weight", as in loss(); "loss", the mean times that weight; and
  // "correct", out of that weight, where there are classes.
  virtual dist::Totals measure(const nn::Batch& batch) = 0;
  // On rank 0: writes model.safetensors, and whatever else `predict` needs.
  virtual void save(const std::filesystem::path& folder) = 0;

  Recipe recipe;
  std::shared_ptr<const nn::Dataset> train_set;
  std::shared_ptr<const nn::Dataset> test_set;  // May be null.
  // Such as "mlp(inputs=784, width=512, ...)". A run resumes only if this is the same.
  std::string description;
  // For regression: one unit of "y" in the user's own units, and the variance of the held-out "y".
  std::optional<double> target_scale;
  double test_variance = 0;
};

// Seeds the default generator first. Bad input throws InputError.
std::unique_ptr<Task> make_task(const TaskOptions& options);

// If `path` is a checkpoint, the model's tensors in it, named as in state_dict().
std::optional<NamedTensors> weights_in_checkpoint(const std::filesystem::path& path);
// Refuses weights that do not fit, naming `init` as their source.
void load_starting_weights(nn::Module& model, const NamedTensors& weights,
                           const std::filesystem::path& init);

// What make_task calls for gpt and llama.
std::unique_ptr<Task> make_language_task(const TaskOptions& options);

}  // namespace lockstep::apps
