#pragma once

#include "apps/models/models.h"
#include "lockstep/nn/dropout.h"
#include "lockstep/nn/layers.h"

namespace lockstep::apps {

// Two 3x3 convolutions, pooling and two linear layers, for images of
// [channels, height, width], [height, width, channels] or, in grey, [height, width].
class Cnn : public nn::Layer {
 public:
  static constexpr int64_t kSmallestSide = 6;

  explicit Cnn(const ModelSpec& spec)
      : channels_last_(has_channels_last(spec.input)),
        conv1_(add<nn::Conv2d>("conv1", image_shape(spec.input)[0], spec.channels, 3)),
        conv2_(add<nn::Conv2d>("conv2", spec.channels, 2 * spec.channels, 3)),
        fc1_(add<nn::Linear>("fc1", pooled_features(spec), spec.width)),
        fc2_(add<nn::Linear>("fc2", spec.width, spec.outputs)),
        dropout_(add<nn::Dropout>("dropout", spec.dropout)) {}

  Tensor operator()(const Tensor& images) override {
    Tensor x = images.dim() == 3 ? images.unsqueeze(1) : images;
    if (channels_last_) x = x.permute({0, 3, 1, 2});
    x = conv1_(x, Activation::relu);
    // ReLU commutes with max pooling, and has a quarter of the work after it.
    x = relu(max_pool2d(conv2_(x), 2));
    x = fc1_(dropout_(x.flatten(1)), Activation::relu);
    return fc2_(dropout_(x));
  }

  // [channels, height, width], from a row of two or three dimensions.
  static Shape image_shape(const Shape& row) {
    if (row.size() == 2) return {1, row[0], row[1]};
    return has_channels_last(row) ? Shape{row[2], row[0], row[1]} : row;
  }

  // Each convolution takes 2 from a side, and pooling halves the rest.
  static int64_t pooled_features(const ModelSpec& spec) {
    const Shape image = image_shape(spec.input);
    return 2 * spec.channels * ((image[1] - 4) / 2) * ((image[2] - 4) / 2);
  }

 private:
  // No image is that narrow, so these are grey, RGB or RGBA.
  static bool has_channels_last(const Shape& row) { return row.size() == 3 && row[2] <= 4; }

  bool channels_last_;
  nn::Conv2d& conv1_;
  nn::Conv2d& conv2_;
  nn::Linear& fc1_;
  nn::Linear& fc2_;
  nn::Dropout& dropout_;
};

}  // namespace lockstep::apps
