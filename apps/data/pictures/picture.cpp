#include "apps/data/pictures/picture.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "apps/cli/refuse.h"
#include "apps/data/pictures/codecs.h"

namespace lockstep::apps::pictures {
namespace {

using namespace std::string_view_literals;

struct Format {
  std::string_view start, end;
  Decoded (*read)(std::string_view, Read);
};

constexpr Format kFormats[] = {{"\xFF\xD8\xFF"sv, "\xFF\xD9"sv, read_jpeg},
                               {"\x89PNG\r\n\x1A\n"sv, "IEND\xAE\x42\x60\x82"sv, read_png}};

const Format& format_of(std::string_view file) {
  if (file.empty()) refuse("it is empty");
  for (const Format& format : kFormats) {
    if (file.starts_with(format.start)) return format;
  }
  refuse("it is neither JPEG nor PNG");
}

// From 1 to 8. Damaged EXIF data counts as none, as it does for viewers.
int orientation_in(std::string_view tiff) {
  constexpr size_t kOrientationTag = 0x112, kEntryBytes = 12;
  const bool is_big_endian = tiff.starts_with("MM");
  if (!is_big_endian && !tiff.starts_with("II")) return 1;
  const auto number = [&](size_t at, size_t bytes) {
    size_t value = 0;
    for (size_t i = 0; i < bytes && at + bytes <= tiff.size(); ++i)
      value = value << 8 | static_cast<uint8_t>(tiff[at + (is_big_endian ? i : bytes - 1 - i)]);
    return value;
  };
  const size_t directory = number(4, 4);
  for (size_t i = 0; i < number(directory, 2); ++i) {
    const size_t entry = directory + 2 + i * kEntryBytes;
    if (number(entry, 2) != kOrientationTag) continue;
    const bool is_long = number(entry + 2, 2) == 4;
    const size_t value = number(entry + 8, is_long ? 4 : 2);
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  return 1;
}

Picture upright(Picture stored, int orientation) {
  if (orientation == 1) return stored;
  // The stored corner that belongs at the top left, and whether its rows are really columns.
  const auto is_one_of = [&](std::string_view digits) {
    return digits.find(static_cast<char>('0' + orientation)) != digits.npos;
  };
  const bool from_right = is_one_of("2378"), from_below = is_one_of("3467");
  const bool swaps = orientation >= 5;
  const int64_t width = stored.width(), height = stored.height();
  const uint8_t* corner =
      stored.row(from_below ? height - 1 : 0) + (from_right ? 3 * (width - 1) : 0);
  int64_t across = from_right ? -3 : 3, down = from_below ? -3 * width : 3 * width;
  if (swaps) std::swap(across, down);

  Picture turned(swaps ? height : width, swaps ? width : height);
  constexpr int64_t kStrip = 64;  // Columns whose stored rows stay in the cache.
  for (int64_t first = 0; first < turned.width(); first += kStrip) {
    const int64_t end = std::min(first + kStrip, turned.width());
    for (int64_t y = 0; y < turned.height(); ++y) {
      uint8_t* row = turned.row(y);
      for (int64_t x = first; x < end; ++x)
        std::memcpy(row + 3 * x, corner + (y * down + x * across), 3);
    }
  }
  return turned;
}

}  // namespace

void Picture::require_size(int64_t width, int64_t height) {
  if (std::min(width, height) >= 1 && std::max(width, height) <= kLongestSide &&
      width * height <= kMostPixels) {
    return;
  }
  refuse("it is {} by {} pixels, and the limits are {} on a side and {} in all", width, height,
         kLongestSide, kMostPixels);
}

Picture::Picture(int64_t width, int64_t height) : width_(width), height_(height) {
  require_size(width, height);
  bytes_.reset(new uint8_t[width * height * 3 + kSlack]);
  std::fill_n(row(height), kSlack, 0);
}

Picture decode(std::string_view file) {
  Decoded decoded = format_of(file).read(file, Read::pixels);
  return upright(std::move(*decoded.picture), orientation_in(decoded.exif));
}

// A file that lacks its closing mark is cut short, or has something appended, as a phone's often
// has. Only decoding tells which.
void check(std::string_view file) {
  const Format& format = format_of(file);
  format.read(file, file.ends_with(format.end) ? Read::header : Read::pixels);
}

}  // namespace lockstep::apps::pictures
