#pragma once

#include <optional>
#include <string>

#include "apps/data/pictures/picture.h"

// The two libraries, behind one signature. Both throw InputError.
namespace lockstep::apps::pictures {

enum class Read : uint8_t { header, pixels };

struct Decoded {
  std::optional<Picture> picture;  // As it is stored.
  std::string exif;                // From its TIFF header on; empty if there is none.
};

Decoded read_jpeg(std::string_view file, Read how_far);
Decoded read_png(std::string_view file, Read how_far);

}  // namespace lockstep::apps::pictures
