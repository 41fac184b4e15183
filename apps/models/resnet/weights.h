#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "apps/models/models.h"

namespace lockstep::apps {

// A ResNet's tensors, with timm's and torchvision's names. All of this throws InputError.
class ResNetWeights {
 public:
  // From timm's folder or a run's, from a safetensors file, or from a checkpoint.
  explicit ResNetWeights(const std::filesystem::path& path);

  // The model that they fit as they are. Its input has the right channels, and no more is known.
  const ModelSpec& spec() const { return spec_; }

  // `model` may have been made for other outputs or `classes`, and then keeps its own head, or for
  // grey images. Returns a notice for each such change.
  std::vector<std::string> load_into(nn::Module& model,
                                     const std::vector<std::string>& classes = {}) const;

 private:
  std::filesystem::path path_;
  NamedTensors tensors_;
  ModelSpec spec_;
  std::vector<std::string> classes_;  // Empty unless a config.json names them.
};

}  // namespace lockstep::apps
