#include "apps/cli/refuse.h"
#include "apps/data/pictures/codecs.h"

#ifndef LOCKSTEP_HAS_PNG
auto lockstep::apps::pictures::read_png(std::string_view, Read) -> Decoded {
  refuse<Error>("this Lockstep cannot read PNG files. Install libpng, and build it again");
}
#else
#include <png.h>

#include <csetjmp>
#include <cstdio>
#include <new>

namespace lockstep::apps::pictures {
namespace {

// libpng's simplified interface would be shorter, but it applies gamma, which training never does.
class PngReader {
 public:
  explicit PngReader(std::string_view file)
      : rest_(file),
        png_(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, stop,
                                    [](png_structp, png_const_charp) {})),
        info_(png_create_info_struct(png_)) {}
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;

  Decoded read(Read how_far) {
    if (info_ == nullptr) throw std::bad_alloc();
    guarded([&] {
      const auto* exif_chunk = reinterpret_cast<png_const_bytep>("eXIf");
      png_set_read_fn(png_, this, take_bytes);
      png_set_user_limits(png_, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // Ours say more.
      // Text and colour profiles are passed over, not unpacked.
      png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
      png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_AS_DEFAULT, exif_chunk, 1);
      png_read_info(png_, info_);
    });
    const int64_t width = png_get_image_width(png_, info_);
    const int64_t height = png_get_image_height(png_, info_);
    Picture::require_size(width, height);
    if (how_far == Read::header) return {};

    Decoded decoded{Picture(width, height), {}};
    guarded([&] {
      png_set_expand(png_);
      png_set_strip_16(png_);
      png_set_strip_alpha(png_);
      png_set_gray_to_rgb(png_);
      const int passes = png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
      if (png_get_rowbytes(png_, info_) != static_cast<size_t>(3 * width))
        png_error(png_, "its pixels do not convert to RGB");
      for (int64_t y = 0; y < passes * height; ++y)
        png_read_row(png_, decoded.picture->row(y % height), nullptr);
      png_read_end(png_, info_);
    });
#ifdef PNG_eXIf_SUPPORTED
    png_uint_32 size = 0;
    if (png_bytep exif = nullptr; png_get_eXIf_1(png_, info_, &size, &exif) != 0)
      decoded.exif.assign(reinterpret_cast<const char*>(exif), size);
#endif
    return decoded;
  }

 private:
  // The library leaves by longjmp, so `calls` must hold nothing that has a destructor.
  template <class Calls>
  void guarded(const Calls& calls) {
    if (setjmp(png_jmpbuf(png_)) == 0) return calls();
    if (is_cut_) refuse("it is cut short");
    refuse("libpng cannot read it: {}", message_);
  }

  [[noreturn]] static void stop(png_structp png, png_const_charp message) {
    auto& reader = *static_cast<PngReader*>(png_get_error_ptr(png));
    std::snprintf(reader.message_, sizeof reader.message_, "%s", message);
    png_longjmp(png, 1);
  }

  static void take_bytes(png_structp png, png_bytep into, size_t count) {
    auto& reader = *static_cast<PngReader*>(png_get_io_ptr(png));
    reader.is_cut_ = count > reader.rest_.size();
    if (reader.is_cut_) png_error(png, "");
    reader.rest_.remove_prefix(reader.rest_.copy(reinterpret_cast<char*>(into), count));
  }

  std::string_view rest_;
  char message_[200] = "";
  bool is_cut_ = false;
  png_structp png_;
  png_infop info_;
};

}  // namespace

Decoded read_png(std::string_view file, Read how_far) { return PngReader(file).read(how_far); }

}  // namespace lockstep::apps::pictures
#endif
