#include "apps/models/resnet/weights.h"

#include "apps/cli/refuse.h"
#include "apps/data/pictures/config.h"
#include "apps/data/table/text.h"
#include "apps/models/task.h"
#include "lockstep/autograd/ops.h"
#include "lockstep/tensor/safetensors.h"

namespace lockstep::apps {
namespace {

NamedTensors read_resnet_tensors(const std::filesystem::path& file) {
  constexpr std::string_view kWrapped = "module.";
  for (const char* ending : {".pth", ".pt", ".bin"}) {
    if (file.extension() != ending) continue;
    refuse(
        "{} is a pickle, which only Python can read. Convert it with safetensors.torch.save_file",
        file.string());
  }
  const std::optional<NamedTensors> saved = weights_in_checkpoint(file);
  const NamedTensors found = saved ? *saved : load_safetensors(file).tensors;
  NamedTensors tensors;
  for (const auto& [name, value] : found)
    tensors.set(name.starts_with(kWrapped) ? name.substr(kWrapped.size()) : name, value);
  return tensors;
}

}  // namespace

ResNetWeights::ResNetWeights(const std::filesystem::path& path)
    : path_(std::filesystem::is_directory(path) ? path / "model.safetensors" : path),
      tensors_(read_resnet_tensors(path_)) {
  const auto shape_of = [&](const char* name, int dims) {
    if (!tensors_.contains(name) || tensors_[name].dim() != dims) {
      refuse("{} is no ResNet of timm's or torchvision's: it has no {} of {} dimensions",
             path_.string(), name, dims);
    }
    return tensors_[name].shape();
  };
  const Shape stem = shape_of("conv1.weight", 4);
  shape_of("layer4.1.conv2.weight", 4);
  spec_ = {.name = "resnet",
           .input = {stem[1], 224, 224},
           .outputs = tensors_.contains("fc.weight") ? shape_of("fc.weight", 2)[0] : 0,
           .classifies = true,
           .width = stem[0],
           .layers = tensors_.contains("layer1.0.conv3.weight")   ? 50
                     : tensors_.contains("layer1.2.conv1.weight") ? 34
                                                                  : 18,
           .will_be_loaded = true};
  // So that a small file cannot ask for a large model.
  if (tensors_["layer4.1.conv2.weight"].shape() != Shape{8 * stem[0], 8 * stem[0], 3, 3}) {
    refuse(
        "{} is another kind of ResNet, such as a wide or a grouped one. Lockstep has resnet18, "
        "resnet34 and resnet50",
        path_.string());
  }
  // Some of timm's variants have the same tensors, and compute something else.
  const std::optional<pictures::Config> config = pictures::Config::in_folder(path);
  if (config && config->architecture != architecture_of(spec_)) {
    refuse(
        "{} holds the architecture {}, but Lockstep has resnet18, resnet34 and resnet50, and "
        "would take these weights for {}",
        path.string(), table::shown(config->architecture), architecture_of(spec_));
  }
  if (config) classes_ = config->classes;
}

std::vector<std::string> ResNetWeights::load_into(nn::Module& model,
                                                  const std::vector<std::string>& classes) const {
  const NamedTensors own = model.state_dict();
  NamedTensors fitted = tensors_;
  std::vector<std::string> notices;
  const bool names_differ = !classes.empty() && !classes_.empty() && classes != classes_;
  if (const int64_t outputs = own["fc.bias"].numel(); outputs != spec_.outputs || names_differ) {
    for (const char* name : {"fc.weight", "fc.bias"}) fitted.set(name, own[name].detach());
    notices.push_back(fmt::format("{} has a head for {} classes{}, so a new one is made for {}",
                                  path_.string(), spec_.outputs,
                                  names_differ ? " of other names" : "", outputs));
  }
  if (own["conv1.weight"].size(1) == 1 && spec_.input[0] == 3) {
    fitted.set("conv1.weight", sum(tensors_["conv1.weight"], 1, true));
    notices.push_back("the images are grey, so the first layer's three colours are added up");
  }
  for (const auto& [name, value] : own) {  // torchvision's oldest files have no counts.
    if (name.ends_with(".num_batches_tracked") && !fitted.contains(name)) fitted.set(name, value);
  }
  try {
    model.load_state_dict(fitted);
  } catch (const Error& error) {
    refuse("{} does not fit {}: {}", path_.string(), architecture_of(spec_), error.what());
  }
  return notices;
}

}  // namespace lockstep::apps
