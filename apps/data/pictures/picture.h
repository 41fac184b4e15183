#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

// Pictures in memory, and the files that they come from.
namespace lockstep::apps::pictures {

constexpr int64_t kLongestSide = 65'500, kMostPixels = int64_t{1} << 27;

// Rows of red, green and blue bytes, from the top, with nothing between them.
class Picture {
 public:
  // Vector code may read so many bytes past the last pixel.
  static constexpr int64_t kSlack = 32;

  // The pixels are not set. Throws InputError beyond the limits above.
  Picture(int64_t width, int64_t height);
  static void require_size(int64_t width, int64_t height);

  int64_t width() const { return width_; }
  int64_t height() const { return height_; }
  uint8_t* row(int64_t y) { return bytes_.get() + y * width_ * 3; }
  const uint8_t* row(int64_t y) const { return bytes_.get() + y * width_ * 3; }

 private:
  int64_t width_, height_;
  std::unique_ptr<uint8_t[]> bytes_;
};

// A JPEG or a PNG file, told apart by content, and turned upright as its EXIF data says. Grey,
// palettes and CMYK become RGB, 16 bits become 8, and alpha is dropped. Throws InputError.
Picture decode(std::string_view file);

// Throws what `decode` would for a file that is empty, cut short, too large or of another format.
// It reads only the two ends of a sound one, so it misses damage in between.
void check(std::string_view file);

}  // namespace lockstep::apps::pictures
