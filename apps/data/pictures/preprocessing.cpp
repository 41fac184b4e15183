#include "apps/data/pictures/preprocessing.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "apps/cli/refuse.h"
#include "lockstep/kernels/portable.h"

namespace lockstep::apps::pictures {
namespace {

// As Python's round does, it takes a half to the even side.
int64_t rounded(double value) { return static_cast<int64_t>(std::nearbyint(value)); }

Picture centre_of(const Picture& picture, const Preprocessing& how) {
  const auto target = static_cast<int64_t>(static_cast<double>(how.size) / how.crop_share);
  const int64_t shorter = std::min(picture.width(), picture.height());
  const auto along = [&](int64_t side) {
    const int64_t stretched = how.squashes ? target : target * side / shorter;
    return Stretch{0, side, stretched, rounded(static_cast<double>(stretched - how.size) / 2),
                   how.size};
  };
  return resize(picture, along(picture.width()), along(picture.height()), how.filter);
}

// Ten tries at 8% to 100% of the area with sides within 4 to 3, and else the largest such centre.
Picture random_part_of(const Picture& picture, const Preprocessing& how, Generator& random) {
  constexpr double kLeastArea = 0.08, kWidest = 4.0 / 3;
  const auto unit = [&] { return static_cast<double>(random.next() >> 11) * 0x1p-53; };
  const int64_t width = picture.width(), height = picture.height();
  const auto cut = [&](int64_t left, int64_t top, int64_t columns, int64_t rows) {
    return resize(picture, {left, columns, how.size, 0, how.size},
                  {top, rows, how.size, 0, how.size}, how.filter);
  };
  for (int attempt = 0; attempt < 10; ++attempt) {
    const double area =
        static_cast<double>(width * height) * (kLeastArea + (1 - kLeastArea) * unit());
    const double ratio = portable::pow(kWidest, 2 * unit() - 1);
    const int64_t columns = rounded(std::sqrt(area * ratio));
    const int64_t rows = rounded(std::sqrt(area / ratio));
    if (columns < 1 || columns > width || rows < 1 || rows > height) continue;
    const auto left = static_cast<int64_t>(random.next() % (width - columns + 1));
    const auto top = static_cast<int64_t>(random.next() % (height - rows + 1));
    return cut(left, top, columns, rows);
  }
  const int64_t columns = std::min(width, rounded(static_cast<double>(height) * kWidest));
  const int64_t rows = std::min(height, rounded(static_cast<double>(width) * kWidest));
  return cut((width - columns) / 2, (height - rows) / 2, columns, rows);
}

Tensor normalized(const Picture& square, const Preprocessing& how, bool mirrors) {
  const int64_t side = square.width(), step = mirrors ? -3 : 3;
  Tensor planes = empty({3, side, side});
  float* out = planes.data<float>();
  for (int channel = 0; channel < 3; ++channel) {
    float of_byte[256];
    for (int byte = 0; byte < 256; ++byte) {
      of_byte[byte] = (static_cast<float>(byte) / 255 - how.mean[channel]) / how.deviation[channel];
    }
    for (int64_t y = 0; y < side; ++y, out += side) {
      const uint8_t* in = square.row(y) + channel + (mirrors ? 3 * (side - 1) : 0);
      for (int64_t x = 0; x < side; ++x) out[x] = of_byte[in[x * step]];
    }
  }
  return planes;
}

}  // namespace

void Preprocessing::check() const {
  if (size < 1 || size > kLargestInput)
    refuse("the picture size must be from 1 to {}, but is {}", kLargestInput, size);
  if (!(crop_share >= 0.1 && crop_share <= 1))
    refuse("the share that the crop keeps must be from 0.1 to 1, but is {}", crop_share);
  for (int channel = 0; channel < 3; ++channel) {
    if (std::abs(mean[channel]) < 1e6f && deviation[channel] > 1e-6f && deviation[channel] < 1e6f)
      continue;
    refuse("pixels cannot be normalized by the mean {} and the deviation {}", mean, deviation);
  }
}

std::string Preprocessing::describe() const {
  return fmt::format("{}, {}={}, mean={}, std={}",
                     filter == Filter::bilinear ? "bilinear" : "bicubic",
                     squashes ? "squash" : "crop", crop_share, mean, deviation);
}

Tensor prepare(const Picture& picture, const Preprocessing& how) {
  Generator unused;
  return prepare(picture, how, Augment::none, unused);
}

Tensor prepare(const Picture& picture, const Preprocessing& how, Augment augment,
               Generator& random) {
  how.check();
  const Picture square =
      augment == Augment::crop ? random_part_of(picture, how, random) : centre_of(picture, how);
  return normalized(square, how, augment != Augment::none && random.next() % 2 == 1);
}

}  // namespace lockstep::apps::pictures
