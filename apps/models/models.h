#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "lockstep/nn/module.h"

// The built-in models that map a row of inputs to a row of outputs.
namespace lockstep::apps {

struct ModelSpec {
  std::string name;     // toy, mlp, cnn or resnet.
  Shape input;          // Of one row.
  int64_t outputs = 0;  // Classes, or numbers to predict.
  bool classifies = false;
  int64_t width = 0;     // Of the hidden layers.
  int64_t layers = 0;    // mlp: how many of them; resnet: its depth.
  int64_t channels = 0;  // cnn: of the first convolution; the second has twice as many.
  double dropout = 0;
  // The rest is for resnet.
  int64_t norm_group = 32;  // BatchNorm's group_size.
  bool recompute = false;
  bool will_be_loaded = false;  // Spares the time to draw starting weights.
};

// [rows, features], whatever the shape of one row.
inline Tensor as_rows(const Tensor& x) {
  if (x.dim() == 2) return x;
  return x.dim() == 1 ? x.unsqueeze(1) : x.flatten(1);
}

// A row of images is [channels, height, width], [height, width, channels] or, in grey, [height,
// width]. No image is 4 pixels narrow, so such a last dimension is grey, RGB or RGBA.
inline bool has_channels_last(const Shape& row) { return row.size() == 3 && row[2] <= 4; }
// [channels, height, width], from any of those.
inline Shape image_shape(const Shape& row) {
  if (row.size() == 2) return {1, row[0], row[1]};
  return has_channels_last(row) ? Shape{row[2], row[0], row[1]} : row;
}
// [rows, channels, height, width], from a batch of such rows.
inline Tensor channels_first(const Tensor& images, const Shape& row) {
  const Tensor x = images.dim() == 3 ? images.unsqueeze(1) : images;
  return has_channels_last(row) ? x.permute({0, 3, 1, 2}) : x;
}

// Takes [rows, input...] to [rows, outputs]. Throws InputError if the spec makes no such model.
std::unique_ptr<nn::Layer> make_model(const ModelSpec& spec);
// "mlp(input=[1, 28, 28], outputs=10, ...)"
std::string describe(const ModelSpec& spec);
// As config.json names it: "cnn", or timm's "resnet18".
std::string architecture_of(const ModelSpec& spec);

// Writes folder/model.safetensors, with the spec in its metadata.
void save_model(const std::filesystem::path& folder, const ModelSpec& spec,
                const nn::Module& model);

struct SavedModel {
  ModelSpec spec;
  std::unique_ptr<nn::Layer> model;  // On the CPU, in eval mode.
};
// Throws InputError unless save_model wrote the folder.
SavedModel load_model(const std::filesystem::path& folder);

}  // namespace lockstep::apps
