#pragma once

#include "apps/models/models.h"
#include "lockstep/nn/dropout.h"
#include "lockstep/nn/layers.h"

namespace lockstep::apps {

// Two 3x3 convolutions, pooling and two linear layers, for images.
class Cnn : public nn::Layer {
 public:
  static constexpr int64_t kSmallestSide = 6;

  explicit Cnn(const ModelSpec& spec)
      : input_(spec.input),
        conv1_(add<nn::Conv2d>("conv1", image_shape(spec.input)[0], spec.channels, 3)),
        conv2_(add<nn::Conv2d>("conv2", spec.channels, 2 * spec.channels, 3)),
        fc1_(add<nn::Linear>("fc1", pooled_features(spec), spec.width)),
        fc2_(add<nn::Linear>("fc2", spec.width, spec.outputs)),
        dropout_(add<nn::Dropout>("dropout", spec.dropout)) {}

  Tensor operator()(const Tensor& images) override {
    Tensor x = conv1_(channels_first(images, input_), Activation::relu);
    // ReLU commutes with max pooling, and has a quarter of the work after it.
    x = relu(max_pool2d(conv2_(x), 2));
    x = fc1_(dropout_(x.flatten(1)), Activation::relu);
    return fc2_(dropout_(x));
  }

  // Each convolution takes 2 from a side, and pooling halves the rest.
  static int64_t pooled_features(const ModelSpec& spec) {
    const Shape image = image_shape(spec.input);
    return 2 * spec.channels * ((image[1] - 4) / 2) * ((image[2] - 4) / 2);
  }

 private:
  Shape input_;
  nn::Conv2d& conv1_;
  nn::Conv2d& conv2_;
  nn::Linear& fc1_;
  nn::Linear& fc2_;
  nn::Dropout& dropout_;
};

}  // namespace lockstep::apps
