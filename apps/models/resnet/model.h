#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "apps/models/models.h"
#include "lockstep/nn/batch_norm.h"
#include "lockstep/nn/dropout.h"
#include "lockstep/nn/layers.h"
#include "lockstep/nn/recompute.h"
#include "lockstep/tensor/random.h"

// ResNet-18, -34 and -50, with the names that timm and torchvision share.
namespace lockstep::apps {

// A convolution and its BatchNorm, as two children of `owner`.
class ConvNorm {
 public:
  struct Sizes {
    int64_t in, out, kernel, stride = 1;
  };

  ConvNorm(nn::Module& owner, const std::string& conv_name, const std::string& norm_name,
           const Sizes& sizes, const ModelSpec& spec)
      : filters_(owner.add<nn::Module>(conv_name).add_parameter("weight", start(sizes, spec))),
        options_{.stride = sizes.stride, .padding = sizes.kernel / 2},
        norm_(&owner.add<nn::BatchNorm2d>(norm_name, sizes.out,
                                          nn::BatchNormOptions{.group_size = spec.norm_group})) {}

  Tensor operator()(const Tensor& x, Activation fused, const Tensor& residual = {}) const {
    return (*norm_)(conv2d(x, filters_, {}, options_), fused, residual);
  }
  const Tensor& scale() const { return norm_->weight; }

 private:
  static Tensor start(const Sizes& sizes, const ModelSpec& spec) {
    const Shape shape{sizes.out, sizes.in, sizes.kernel, sizes.kernel};
    if (spec.will_be_loaded) return zeros(shape);
    const auto fan_out = static_cast<double>(sizes.out * sizes.kernel * sizes.kernel);
    return randn(shape) * std::sqrt(2 / fan_out);
  }

  Tensor filters_;
  Conv2dOptions options_;
  nn::BatchNorm2d* norm_;
};

// relu(x + f(x)). In ResNet-50, f narrows to `width` channels, and widens fourfold again.
class ResidualBlock : public nn::Layer {
 public:
  static int64_t widening(const ModelSpec& spec) { return spec.layers == 50 ? 4 : 1; }

  ResidualBlock(int64_t in, int64_t width, int64_t stride, const ModelSpec& spec) {
    using Plan = std::vector<ConvNorm::Sizes>;
    const int64_t out = width * widening(spec);
    for (const ConvNorm::Sizes& sizes :
         out == width ? Plan{{in, width, 3, stride}, {width, out, 3}}
                      : Plan{{in, width, 1}, {width, width, 3, stride}, {width, out, 1}}) {
      const std::string number = std::to_string(steps_.size() + 1);
      steps_.emplace_back(*this, "conv" + number, "bn" + number, sizes, spec);
    }
    if (in != out || stride != 1) {
      shortcut_.emplace(*this, "downsample.0", "downsample.1", ConvNorm::Sizes{in, out, 1, stride},
                        spec);
    }
    steps_.back().scale().detach().fill_(0);  // As in timm, a new block passes its input on.
  }

  Tensor operator()(const Tensor& x) override {
    Tensor y = x;
    for (size_t i = 0; i + 1 < steps_.size(); ++i) y = steps_[i](y, Activation::relu);
    const Tensor passed = shortcut_ ? (*shortcut_)(x, Activation::none) : x;
    return steps_.back()(y, Activation::relu, passed);
  }

 private:
  std::vector<ConvNorm> steps_;
  std::optional<ConvNorm> shortcut_;
};

// `spec.layers` is the depth, and `spec.width` the channels of the first stage: usually 64.
class ResNet : public nn::Layer {
 public:
  explicit ResNet(const ModelSpec& spec)
      : input_(spec.input),
        recomputes_(spec.recompute),
        stem_(*this, "conv1", "bn1", {image_shape(spec.input)[0], spec.width, 7, 2}, spec) {
    const Shape counts = spec.layers == 18 ? Shape{2, 2, 2, 2} : Shape{3, 4, 6, 3};
    int64_t channels = spec.width;
    for (int stage = 0; stage < 4; ++stage) {
      const int64_t width = spec.width << stage;
      for (int64_t i = 0; i < counts[stage]; ++i) {
        const std::string name = "layer" + std::to_string(stage + 1) + "." + std::to_string(i);
        blocks_.push_back(
            &add<ResidualBlock>(name, channels, width, stage > 0 && i == 0 ? 2 : 1, spec));
        channels = width * ResidualBlock::widening(spec);
      }
    }
    dropout_ = &add<nn::Dropout>("dropout", spec.dropout);
    fc_ = &add<nn::Linear>("fc", channels, spec.outputs);
  }

  // [rows, features]: what the head sees.
  Tensor features(const Tensor& images) {
    const auto stem = [this](const Tensor& x) {
      return max_pool2d(stem_(x, Activation::relu), 3, {.stride = Size2d(2), .padding = 1});
    };
    Tensor x = channels_first(images, input_);
    x = recomputes_ ? nn::recompute(stem, x) : stem(x);
    for (ResidualBlock* block : blocks_) x = recomputes_ ? nn::recompute(*block, x) : (*block)(x);
    return mean(x.flatten(2), 2);
  }

  Tensor operator()(const Tensor& images) override { return (*fc_)((*dropout_)(features(images))); }

 private:
  const Shape input_;
  const bool recomputes_;
  const ConvNorm stem_;
  std::vector<ResidualBlock*> blocks_;
  nn::Dropout* dropout_;
  nn::Linear* fc_;
};

}  // namespace lockstep::apps
