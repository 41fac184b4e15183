#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "lockstep/nn/module.h"

// The built-in models that map a row of inputs to a row of outputs.
namespace lockstep::apps {

struct ModelSpec {
  std::string name;     // toy, mlp or cnn.
  Shape input;          // Of one row.
  int64_t outputs = 0;  // Classes, or numbers to predict.
  bool classifies = false;
  int64_t width = 0;     // Of the hidden layers.
  int64_t layers = 0;    // mlp: how many of them.
  int64_t channels = 0;  // cnn: of the first convolution; the second has twice as many.
  double dropout = 0;
};

// [rows, features], whatever the shape of one row.
inline Tensor as_rows(const Tensor& x) {
  if (x.dim() == 2) return x;
  return x.dim() == 1 ? x.unsqueeze(1) : x.flatten(1);
}

// Takes [rows, input...] to [rows, outputs]. Throws InputError if the spec makes no such model.
std::unique_ptr<nn::Layer> make_model(const ModelSpec& spec);
// "mlp(input=[1, 28, 28], outputs=10, ...)"
std::string describe(const ModelSpec& spec);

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
