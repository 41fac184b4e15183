#include "apps/cli/refuse.h"
#include "apps/data/pictures/codecs.h"

#ifndef LOCKSTEP_HAS_JPEG
auto lockstep::apps::pictures::read_jpeg(std::string_view, Read) -> Decoded {
  refuse<Error>("this Lockstep cannot read JPEG files. Install libjpeg-turbo, and build it again");
}
#else
#include <csetjmp>
#include <cstdio>
#include <vector>
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

namespace lockstep::apps::pictures {
namespace {

// Each scan of a progressive file is a pass over all of it. Encoders write about ten.
constexpr int kMostScans = 100;

class JpegReader {
 public:
  JpegReader() {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = stop;
    errors_.emit_message = judge_warning;
    progress_.progress_monitor = count_scans;
  }
  ~JpegReader() { jpeg_destroy_decompress(&info_); }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;

  Decoded read(std::string_view file, Read how_far) {
    guarded([&] {
      jpeg_create_decompress(&info_);
      info_.progress = &progress_;
      jpeg_mem_src(&info_, reinterpret_cast<const unsigned char*>(file.data()), file.size());
      jpeg_save_markers(&info_, JPEG_APP0 + 1, 0xFFFF);
      jpeg_read_header(&info_, TRUE);
    });
    Picture::require_size(info_.image_width, info_.image_height);
    if (how_far == Read::header) return {};

    Decoded decoded{Picture(info_.image_width, info_.image_height), exif()};
    const bool is_ink = info_.num_components == 4;
    info_.out_color_space = is_ink ? JCS_CMYK : JCS_RGB;
    std::vector<uint8_t> inks(is_ink ? size_t{4} * info_.image_width : 0);
    guarded([&] {
      jpeg_start_decompress(&info_);
      while (info_.output_scanline < info_.output_height) {
        uint8_t* const rgb = decoded.picture->row(info_.output_scanline);
        JSAMPROW row = is_ink ? inks.data() : rgb;
        jpeg_read_scanlines(&info_, &row, 1);
        // Adobe's programs, from which such files come, store the inks inverted.
        for (size_t x = 0; x < inks.size() / 4; ++x) {
          for (size_t c = 0; c < 3; ++c)
            rgb[3 * x + c] = static_cast<uint8_t>((inks[4 * x + c] * inks[4 * x + 3] + 127) / 255);
        }
      }
    });
    return decoded;
  }

 private:
  // The library leaves by longjmp, so `calls` must hold nothing that has a destructor.
  template <class Calls>
  void guarded(const Calls& calls) {
    if (setjmp(failure_) == 0) return calls();
    if (info_.input_scan_number > kMostScans) refuse("it has over {} scans", kMostScans);
    if (errors_.msg_code == JWRN_JPEG_EOF) refuse("it is cut short");
    char message[JMSG_LENGTH_MAX];
    errors_.format_message(reinterpret_cast<j_common_ptr>(&info_), message);
    refuse("libjpeg cannot read it: {}", message);
  }

  static JpegReader& owner_of(j_common_ptr info) {
    return *static_cast<JpegReader*>(info->client_data);
  }
  [[noreturn]] static void stop(j_common_ptr info) { std::longjmp(owner_of(info).failure_, 1); }

  // After these the library would make up the missing pixels. The other warnings cost none.
  static void judge_warning(j_common_ptr info, int /*level*/) {
    for (const int loss : {JWRN_JPEG_EOF, JWRN_HIT_MARKER, JWRN_HUFF_BAD_CODE, JWRN_MUST_RESYNC}) {
      if (info->err->msg_code == loss) stop(info);
    }
  }
  static void count_scans(j_common_ptr info) {
    if (owner_of(info).info_.input_scan_number > kMostScans) stop(info);
  }

  std::string exif() const {
    constexpr std::string_view kStart("Exif\0\0", 6);
    for (jpeg_saved_marker_ptr marker = info_.marker_list; marker != nullptr;
         marker = marker->next) {
      const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (data.starts_with(kStart)) return std::string(data.substr(kStart.size()));
    }
    return {};
  }

  jpeg_decompress_struct info_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf failure_;
};

}  // namespace

Decoded read_jpeg(std::string_view file, Read how_far) { return JpegReader().read(file, how_far); }

}  // namespace lockstep::apps::pictures
#endif
