#include "apps/models/gpt/weights.h"

#include "apps/cli/refuse.h"
#include "lockstep/tensor/safetensors.h"

namespace lockstep::apps {
namespace {

namespace fs = std::filesystem;

constexpr double kMaxGptParameters = 2e9;  // GPT-2 XL has 1.6e9.

// Its own inverse.
Tensor in_other_layout(std::string_view name, const Tensor& tensor) {
  const bool is_linear = name.find(".c_") != name.npos && tensor.dim() == 2;
  return is_linear ? tensor.detach().transpose(0, 1) : tensor.detach();
}

fs::path gpt_weights_file(const fs::path& path) {
  if (!fs::is_directory(path)) return path;
  const fs::path file = path / "model.safetensors";
  for (const char* other : {"pytorch_model.bin", "model.safetensors.index.json"}) {
    if (fs::exists(file) || !fs::exists(path / other)) continue;
    refuse(
        "{} has {} but no model.safetensors. Load it in Transformers and call "
        "save_pretrained(FOLDER, max_shard_size=\"50GB\")",
        path.string(), other);
  }
  return file;
}

// Under the names and shapes of Gpt's parameters.
NamedTensors as_gpt_state(const NamedTensors& stored) {
  NamedTensors state;
  for (const auto& [stored_name, tensor] : stored) {
    std::string_view name = stored_name;
    for (const std::string_view prefix : {"module.", "transformer."}) {
      if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
    }
    const bool is_mask = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
    if (is_mask) continue;
    if (!is_floating(tensor.dtype())) {
      refuse("{} is {}, and not a floating-point tensor", name, to_string(tensor.dtype()));
    }
    if (name == "lm_head.weight") name = "wte.weight";
    if (const Tensor* twin = state.find(name)) {
      if (twin->shape() != tensor.shape() ||
          sum(ne(twin->to(DType::f32), tensor.to(DType::f32))).item<int64_t>() != 0) {
        refuse("it has two different values for {}. lm_head.weight must be tied to wte.weight",
               name);
      }
    }
    state.set(std::string(name), in_other_layout(name, tensor));
  }
  return state;
}

// Enough to know that the model is no larger than the file. load_state_dict checks the rest.
void require_gpt_shapes(const NamedTensors& state, const GptConfig& config) {
  const auto require = [&](const std::string& name, const Shape& expected) {
    const Tensor* found = state.find(name);
    if (found == nullptr) refuse("it has no tensor {}", name);
    if (found->shape() != expected) {
      refuse("{} is {}, not {}", name, to_string(found->shape()), to_string(expected));
    }
  };
  require("wte.weight", {config.vocabulary, config.width});
  require("wpe.weight", {config.context, config.width});
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    require(fmt::format("h.{}.attn.c_proj.weight", layer), {config.width, config.width});
  }
}

}  // namespace

void check_gpt_sizes(const GptConfig& config) {
  const auto require = [](const char* what, int64_t value, int64_t most) {
    if (value >= 1 && value <= most) return;
    refuse("gpt's {} must be from 1 to {}, but is {}", what, most, value);
  };
  require("vocabulary", config.vocabulary, 1 << 20);
  require("context", config.context, 1 << 16);
  require("width", config.width, 1 << 14);
  require("number of heads", config.heads, config.width);
  require("number of layers", config.layers, 1 << 10);
  if (config.width % config.heads != 0) {
    refuse("gpt's width, {}, must be a multiple of its number of heads, {}", config.width,
           config.heads);
  }
  if (!(config.dropout >= 0 && config.dropout < 1)) {
    refuse("gpt's dropout must be at least 0 and below 1, but is {}", config.dropout);
  }
  const auto parameters = static_cast<double>(
      config.width * (config.vocabulary + config.context + 12 * config.width * config.layers));
  if (parameters > kMaxGptParameters) {
    refuse("these sizes give gpt {:.1f} billion parameters, and the limit is {} billion",
           parameters / 1e9, kMaxGptParameters / 1e9);
  }
}

std::unique_ptr<Gpt> load_gpt(const GptConfig& config, const fs::path& path) {
  check_gpt_sizes(config);
  const fs::path file = gpt_weights_file(path);
  const NamedTensors stored = load_safetensors(file).tensors;
  try {
    const NamedTensors state = as_gpt_state(stored);
    require_gpt_shapes(state, config);
    auto model = std::make_unique<Gpt>(config);
    model->load_state_dict(state);
    return model;
  } catch (const Error& error) {
    refuse("{} does not fit a GPT-2 of {} layers, width {}, context {} and vocabulary {}: {}",
           file.string(), config.layers, config.width, config.context, config.vocabulary,
           error.what());
  }
}

NamedTensors hugging_face_weights(const Gpt& model) {
  NamedTensors weights;
  for (const auto& [name, tensor] : model.state_dict()) {
    weights.set(name, in_other_layout(name, tensor));
  }
  return weights;
}

}  // namespace lockstep::apps
