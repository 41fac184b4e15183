#pragma once

#include <zlib.h>

#include <string>

#include "lockstep/tensor/random.h"
#include "lockstep/tensor/safetensors.h"
#include "tests/support/files.h"

namespace lockstep::test {

inline std::string picture_file(const std::string& name) {
  return read_file(fixture("pictures/" + name));
}

// What Pillow and timm gave: see make_pictures.py.
inline const NamedTensors& expected_of_pictures() {
  static const NamedTensors all =
      load_safetensors(fixture("pictures/expected.safetensors")).tensors;
  return all;
}

inline std::string big_endian(uint32_t value) {
  std::string bytes;
  for (const int shift : {24, 16, 8, 0}) bytes += static_cast<char>(value >> shift);
  return bytes;
}

inline uint32_t crc_of(std::string_view bytes) {
  return crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

// `rows` holds a filter's byte and the RGB bytes of each row, or lies.
inline std::string png_bytes(uint32_t width, uint32_t height, const std::string& rows) {
  uLongf size = compressBound(rows.size());
  std::string packed(size, '\0');
  compress(reinterpret_cast<Bytef*>(packed.data()), &size,
           reinterpret_cast<const Bytef*>(rows.data()), rows.size());
  std::string file = "\x89PNG\r\n\x1A\n";
  for (const std::string& chunk :
       {"IHDR" + big_endian(width) + big_endian(height) + std::string("\x08\x02\0\0\0", 5),
        "IDAT" + packed.substr(0, size), std::string("IEND")}) {
    file += big_endian(chunk.size() - 4) + chunk + big_endian(crc_of(chunk));
  }
  return file;
}

// Noise of a random size, in which one colour is bright.
inline std::string tinted_png(int colour, Generator& random) {
  const uint32_t width = 12 + random.next() % 20, height = 12 + random.next() % 20;
  std::string rows;
  for (uint32_t y = 0; y < height; ++y) {
    rows += '\0';
    for (int i = 0; i < 3 * static_cast<int>(width); ++i)
      rows += static_cast<char>(random.next() % 128 + (i % 3 == colour ? 128 : 0));
  }
  return png_bytes(width, height, rows);
}

inline void write_under(const std::filesystem::path& path, std::string_view bytes) {
  std::filesystem::create_directories(path.parent_path());
  write_file(path, bytes);
}

// The classes blue, green and red.
inline void write_colours(const std::filesystem::path& root, int each, uint64_t seed = 1) {
  Generator random(seed);
  int colour = 0;
  for (const char* name : {"red", "green", "blue"}) {
    for (int i = 0; i < each; ++i)
      write_under(root / name / (std::to_string(i) + ".png"), tinted_png(colour, random));
    ++colour;
  }
}

}  // namespace lockstep::test
