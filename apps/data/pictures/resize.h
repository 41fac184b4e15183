#pragma once

#include "apps/data/pictures/picture.h"

namespace lockstep::apps::pictures {

enum class Filter : uint8_t { bilinear, bicubic };

// What becomes of one axis: `length` pixels from `first` are cut out and stretched to `stretched`,
// and of those, `kept` from `first_kept` are computed.
struct Stretch {
  int64_t first, length, stretched, first_kept, kept;
};

// Antialiased, with the bytes that Pillow's crop, resize and crop give. It is integer arithmetic,
// so they are the same on every machine.
Picture resize(const Picture& picture, const Stretch& x, const Stretch& y, Filter filter);

}  // namespace lockstep::apps::pictures
