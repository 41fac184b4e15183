#include "apps/commands/train/setup.h"

#include <algorithm>
#include <sstream>

#include "apps/cli/refuse.h"
#include "apps/data/pictures/preprocessing.h"
#include "apps/models/cnn.h"

namespace lockstep::apps {
namespace {

void read_shares(const std::string& text, StepFlags& flags) {
  flags.shares.clear();
  flags.auto_shares = text == "auto";
  if (flags.auto_shares) return;
  if (text.find_first_not_of("0123456789,") != text.npos ||
      text.find_first_of("123456789") == text.npos || ("," + text + ",").find(",,") != text.npos) {
    refuse(
        "must be auto, or a whole number for each rank such as 3,1, and not all 0, but got \"{}\"",
        text);
  }
  std::istringstream parts(text);
  for (std::string part; std::getline(parts, part, ',');)
    flags.shares.push_back(cli::parse_integer(part, 0, nn::Shard::kMostWeight));
}

}  // namespace

void add_step_flags(cli::Command& command, StepFlags& flags) {
  TaskOptions& task = flags.task;
  command.flag("model", task.model, "The built-in model")
      .one_of({"toy", "mlp", "cnn", "resnet", "gpt", "llama"})
      .required();
  command.flag("--width", task.width, "Of the hidden layers; resnet: of the first stage")
      .at_least(1);
  command.flag("--layers", task.layers, "mlp: hidden layers; gpt, llama: blocks").at_least(1);
  command.flag("--channels", task.channels, "cnn: of the first convolution").at_least(1);
  command.flag("--depth", task.depth, "resnet: 18, 34 or 50");
  command
      .flag("--bn-group", task.norm_group, "resnet: rows that are normalized together; default 32")
      .at_least(1)
      .at_most(1 << 24);
  command.flag("--image-size", task.image_size, "resnet, cnn: the side that pictures get")
      .at_least(Cnn::kSmallestSide)
      .at_most(pictures::kLargestInput);
  command.flag("--augment", task.augment, "resnet, cnn: what training does to a picture")
      .one_of({"none", "flip", "crop"});
  command
      .flag("--workers", task.workers,
            "Each rank's threads that load ahead; default: for pictures 2, with a GPU up to 8")
      .at_least(0)
      .at_most(256);
  command.flag("--heads", task.heads, "gpt, llama: attention heads").at_least(1);
  command.flag("--kv-heads", task.kv_heads, "llama: key-value heads; default: half as many")
      .at_least(1);
  command.flag("--context", task.context, "gpt, llama: tokens in a row").at_least(1);
  command.flag("--lora", task.lora.rank, "gpt, llama: train only adapters of this rank")
      .at_least(1);
  command
      .flag("--lora-alpha", task.lora.alpha,
            "Adapters are scaled by this over the rank; default: the rank")
      .above(0)
      .at_most(1e9);
  command
      .flag("--lora-targets", task.lora.targets,
            "Layers to adapt, or all-linear; default: q_proj,v_proj, or gpt's c_attn")
      .value_name("A,B");
  command.flag("--dropout", task.dropout, "The share of activations to drop")
      .at_least(0)
      .at_most(1);
  command.flag("--seed", task.seed, "For the weights, the data's order and dropout");

  command.flag("--micro-batch", flags.micro_batch, "The most rows in one forward pass").at_least(1);
  command.flag("--recompute", task.recompute,
               "resnet, gpt, llama: run each block again in backward, to save memory");
  command.flag("--exact", flags.exact, "The same bits at any number of ranks, on any CPU");
  command
      .custom("--shares", "Each rank's part of the batch, in proportion; or auto, by their speeds",
              [&flags](const std::string& text) { read_shares(text, flags); })
      .value_name("3,1");
  command
      .flag("--optimizer", flags.optimizer,
            "Default: sgd for toy, mlp and resnet, adamw for cnn, gpt and llama")
      .one_of({"sgd", "adam", "adamw"});
  command.flag("--lr", flags.lr, "The learning rate").at_least(0);
  command.flag("--momentum", flags.momentum, "For sgd").at_least(0);
  command.flag("--weight-decay", flags.weight_decay, "Default: 0.01 for adamw, else 0").at_least(0);
  command.flag("--clip", flags.clip, "The most that the gradient's norm may be; 0 for no limit")
      .at_least(0);
  command
      .flag("--precision", flags.precision,
            "Of the operands of matrix products, and on a GPU of activations")
      .one_of({"f32", "bf16"});
  command.flag("--cuda-graph", flags.cuda_graph, "Record a step on the GPU, and replay it");
}

std::unique_ptr<nn::Optimizer> make_optimizer(const StepFlags& flags, Task& task) {
  std::vector<Tensor> parameters = task.model().parameters();
  std::erase_if(parameters, [](const Tensor& parameter) { return !parameter.requires_grad(); });
  const std::string rule = flags.optimizer.empty() ? task.recipe.optimizer : flags.optimizer;
  // A rate that suits SGD does not suit Adam, nor the reverse. PyTorch's default then stands in.
  const bool recipe_applies = (rule == "sgd") == (task.recipe.optimizer == "sgd");
  const double lr = flags.lr.value_or(recipe_applies ? task.recipe.lr : 1e-3);
  const double decay =
      flags.weight_decay.value_or(rule == "adamw" ? nn::AdamWOptions().weight_decay : 0);
  if (rule == "sgd") {
    return std::make_unique<nn::SGD>(
        parameters, nn::SGDOptions{.lr = lr,
                                   .momentum = flags.momentum.value_or(task.recipe.momentum),
                                   .weight_decay = decay});
  }
  if (flags.momentum.value_or(0) != 0)
    refuse("--momentum is for sgd, but the optimizer is {}", rule);
  if (rule == "adam") {
    return std::make_unique<nn::Adam>(parameters, nn::AdamOptions{.lr = lr, .weight_decay = decay});
  }
  return std::make_unique<nn::AdamW>(parameters, nn::AdamWOptions{.lr = lr, .weight_decay = decay});
}

int loader_workers(const StepFlags& flags, const Task& task, Device device) {
  if (flags.task.workers) return static_cast<int>(*flags.task.workers);
  if (!task.recipe.decodes) return 0;
  return device == Device::cpu ? 2 : std::clamp(usable_cores(), 2, 8);
}

dist::TrainerOptions make_trainer_options(const StepFlags& flags, const Task& task, int64_t batch) {
  const int64_t exact_default =
      std::max(std::min((batch + 7) / 8, task.recipe.exact_micro_batch), task.recipe.granule);
  const DType precision = flags.precision == "bf16" ? DType::bf16 : DType::f32;
  return {.micro_batch = flags.micro_batch.value_or(flags.exact ? exact_default : 0),
          .exact = flags.exact,
          .clip = flags.clip,
          .seed = flags.task.seed,
          .precision = precision,
          .cuda_graph = flags.cuda_graph,
          .definition = {{"model", task.description}},
          .activations = precision,
          .save_frozen = false,
          .shares = flags.shares,
          .auto_shares = flags.auto_shares};
}

}  // namespace lockstep::apps
