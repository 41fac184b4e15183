#pragma once

#include <array>
#include <string>

#include "apps/data/pictures/resize.h"
#include "lockstep/tensor/random.h"

// From a picture to what a model sees: f32 [3, size, size].
namespace lockstep::apps::pictures {

constexpr int64_t kLargestInput = 2048;

// The defaults are torchvision's for ImageNet.
struct Preprocessing {
  int64_t size = 224;
  // The short side is resized to size / crop_share, and the centre is cut out.
  double crop_share = 0.875;
  bool squashes = false;  // So is the long side.
  Filter filter = Filter::bilinear;
  std::array<float, 3> mean = {0.485f, 0.456f, 0.406f}, deviation = {0.229f, 0.224f, 0.225f};

  // Throws InputError if one of these is out of range.
  void check() const;
  std::string describe() const;
};

enum class Augment : uint8_t {
  none,
  flip,  // Mirrors half of the pictures.
  crop,  // That too, after torchvision's RandomResizedCrop.
};

// As timm prepares a picture for evaluation.
Tensor prepare(const Picture& picture, const Preprocessing& how);
Tensor prepare(const Picture& picture, const Preprocessing& how, Augment augment,
               Generator& random);

}  // namespace lockstep::apps::pictures
