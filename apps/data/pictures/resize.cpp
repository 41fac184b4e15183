// Each output pixel is a weighted sum of the inputs under a filter, which widens as the picture
// shrinks. One axis is resized after the other, with a rounding to bytes after each.
#include "apps/data/pictures/resize.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "apps/cli/refuse.h"
#include "lockstep/kernels/device.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define LOCKSTEP_RESIZE_AVX2 __attribute__((target("avx2")))
#endif

namespace lockstep::apps::pictures {
namespace {

constexpr int kWeightBits = 22;
constexpr int32_t kHalfWeight = 1 << (kWeightBits - 1);

double filter_at(Filter filter, double distance) {
  const double d = std::abs(distance);
  if (filter == Filter::bilinear) return std::max(0.0, 1 - d);
  if (d < 1) return (1.5 * d - 2.5) * d * d + 1;
  return d < 2 ? (((d - 5) * d + 8) * d - 4) * -0.5 : 0;
}

// Output i is the sum over k < count[i] of weights[i * stride + k] * input[first[i] + k]. The rest
// of its stride holds zeros.
struct Taps {
  Taps(const Stretch& axis, Filter filter) {
    const double scale = static_cast<double>(axis.length) / static_cast<double>(axis.stretched);
    const double widening = std::max(scale, 1.0), per_pixel = 1 / widening;
    const double reach = (filter == Filter::bilinear ? 1 : 2) * widening;
    stride = (static_cast<int64_t>(2 * reach) + 5) / 4 * 4;
    weights.resize(axis.kept * stride);
    std::vector<double> exact(stride);
    for (int64_t i = 0; i < axis.kept; ++i) {
      const double centre = (static_cast<double>(axis.first_kept + i) + 0.5) * scale;
      const auto nearest = [](double x) { return static_cast<int64_t>(std::floor(x + 0.5)); };
      const int64_t begin = std::max<int64_t>(nearest(centre - reach), 0);
      first.push_back(axis.first + begin);
      count.push_back(std::min(nearest(centre + reach), axis.length) - begin);
      double total = 0;
      for (int64_t k = 0; k < count[i]; ++k) {
        exact[k] = filter_at(filter, (static_cast<double>(begin + k) - centre + 0.5) * per_pixel);
        total += exact[k];
      }
      for (int64_t k = 0; k < count[i]; ++k) {
        const double weight = exact[k] / total * (1 << kWeightBits);
        weights[i * stride + k] = static_cast<int32_t>(weight + std::copysign(0.5, weight));
      }
    }
  }

  int64_t end() const { return first.back() + count.back(); }

  int64_t stride;
  std::vector<int64_t> first, count;
  std::vector<int32_t> weights;
};

uint8_t to_byte(int32_t sum) {
  return static_cast<uint8_t>(std::clamp(sum >> kWeightBits, 0, 255));
}

// Row y of `to` comes from row `top + y` of `from`.
void resize_rows(const Picture& from, int64_t top, const Taps& taps, Picture& to) {
  for (int64_t y = 0; y < to.height(); ++y) {
    uint8_t* out = to.row(y);
    for (int64_t x = 0; x < std::ssize(taps.first); ++x) {
      const uint8_t* in = from.row(top + y) + 3 * taps.first[x];
      const int32_t* weights = &taps.weights[x * taps.stride];
      int32_t red = kHalfWeight, green = kHalfWeight, blue = kHalfWeight;
      for (int64_t k = 0, count = taps.count[x]; k < count; ++k, in += 3) {
        red += weights[k] * in[0];
        green += weights[k] * in[1];
        blue += weights[k] * in[2];
      }
      for (const int32_t sum : {red, green, blue}) *out++ = to_byte(sum);
    }
  }
}

// Sums `count` rows that lie `pitch` apart.
void mix_rows(const uint8_t* in, int64_t pitch, const int32_t* weights, int64_t count,
              int64_t bytes, uint8_t* out) {
  for (int64_t i = 0; i < bytes; ++i) {
    int32_t sum = kHalfWeight;
    for (int64_t k = 0; k < count; ++k) sum += weights[k] * in[k * pitch + i];
    out[i] = to_byte(sum);
  }
}

#ifdef LOCKSTEP_RESIZE_AVX2
LOCKSTEP_RESIZE_AVX2 __m256i four_weights(const int16_t* weights) {
  const __m128i pairs = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(weights));
  return _mm256_permutevar8x32_epi32(_mm256_castsi128_si256(pairs),
                                     _mm256_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1));
}

// Four taps of four rows at a time. The fast multiplication takes 16 bits, so each weight is split
// into a high and a low part.
LOCKSTEP_RESIZE_AVX2 void resize_rows_avx2(const Picture& from, int64_t top, const Taps& taps,
                                           Picture& to) {
  constexpr int kRows = 4, kLowBits = 11;
  std::vector<int16_t> highs(taps.weights.size()), lows(highs.size());
  for (size_t i = 0; i < highs.size(); ++i) {
    highs[i] = static_cast<int16_t>(taps.weights[i] >> kLowBits);
    lows[i] = static_cast<int16_t>(taps.weights[i] & ((1 << kLowBits) - 1));
  }
  // Each half gets two pixels, as red red, green green, blue blue.
  const __m256i pair_up =
      _mm256_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1,  //
                       6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1);
  for (int64_t y = 0; y < to.height(); y += kRows) {
    const uint8_t* in[kRows];
    uint8_t* out[kRows];
    for (int r = 0; r < kRows; ++r) {
      const int64_t row = std::min(y + r, to.height() - 1);
      in[r] = from.row(top + row);
      out[r] = to.row(row);
    }
    for (int64_t x = 0; x < std::ssize(taps.first); ++x) {
      __m256i high_sums[kRows] = {}, low_sums[kRows] = {};
      for (int64_t k = 0, at = 3 * taps.first[x]; k < taps.count[x]; k += 4, at += 12) {
        const __m256i high = four_weights(&highs[x * taps.stride + k]);
        const __m256i low = four_weights(&lows[x * taps.stride + k]);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(in[r] + at));
          const __m256i pixels = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytes), pair_up);
          high_sums[r] = _mm256_add_epi32(high_sums[r], _mm256_madd_epi16(pixels, high));
          low_sums[r] = _mm256_add_epi32(low_sums[r], _mm256_madd_epi16(pixels, low));
        }
      }
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        const __m256i both =
            _mm256_add_epi32(_mm256_slli_epi32(high_sums[r], kLowBits), low_sums[r]);
        __m128i sum =
            _mm_add_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
        sum = _mm_srai_epi32(_mm_add_epi32(sum, _mm_set1_epi32(kHalfWeight)), kWeightBits);
        sum = _mm_packs_epi32(sum, sum);
        const int32_t pixel = _mm_cvtsi128_si32(_mm_packus_epi16(sum, sum));
        std::memcpy(out[r] + 3 * x, &pixel, 3);
      }
    }
  }
}

LOCKSTEP_RESIZE_AVX2 void mix_rows_avx2(const uint8_t* in, int64_t pitch, const int32_t* weights,
                                        int64_t count, int64_t bytes, uint8_t* out) {
  int64_t i = 0;
  for (; i + 32 <= bytes; i += 32) {
    const __m256i half = _mm256_set1_epi32(kHalfWeight);
    __m256i sums[4] = {half, half, half, half};
    for (int64_t k = 0; k < count; ++k) {
      const __m256i weight = _mm256_set1_epi32(weights[k]);
#pragma GCC unroll 4
      for (int64_t j = 0; j < 4; ++j) {
        const auto* eight = reinterpret_cast<const __m128i*>(in + k * pitch + i + 8 * j);
        const __m256i values = _mm256_cvtepu8_epi32(_mm_loadl_epi64(eight));
        sums[j] = _mm256_add_epi32(sums[j], _mm256_mullo_epi32(values, weight));
      }
    }
#pragma GCC unroll 4
    for (__m256i& sum : sums) sum = _mm256_srai_epi32(sum, kWeightBits);
    const __m256i packed = _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]),
                                               _mm256_packs_epi32(sums[2], sums[3]));
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + i),
                        _mm256_permutevar8x32_epi32(packed, order));
  }
  mix_rows(in + i, pitch, weights, count, bytes - i, out + i);
}
#endif

void require_stretch(const char* axis, const Stretch& stretch, int64_t side) {
  const auto [first, length, stretched, first_kept, kept] = stretch;
  if (first < 0 || length < 1 || length > side - first || first_kept < 0 || kept < 1 ||
      kept > kLongestSide || stretched < kept || first_kept > stretched - kept) {
    refuse<Error>(
        "resize: along {}, cannot take {} of {} pixels from {}, and keep {} of {} from {}", axis,
        length, side, first, kept, stretched, first_kept);
  }
}

}  // namespace

Picture resize(const Picture& picture, const Stretch& x, const Stretch& y, Filter filter) {
  require_stretch("x", x, picture.width());
  require_stretch("y", y, picture.height());
  auto* along_rows = resize_rows;
  auto* along_columns = mix_rows;
#ifdef LOCKSTEP_RESIZE_AVX2
  if (std::string_view(cpu_variant()).starts_with("avx")) {
    along_rows = resize_rows_avx2;
    along_columns = mix_rows_avx2;
  }
#endif
  Taps across(x, filter);
  const Taps down(y, filter);
  // Fills `to` from the rows of `from`, whose first is row `top` of the picture.
  const auto mix = [&](const Picture& from, int64_t left, int64_t top, Picture& to) {
    for (int64_t row = 0; row < y.kept; ++row) {
      along_columns(from.row(down.first[row] - top) + 3 * left, 3 * from.width(),
                    &down.weights[row * down.stride], down.count[row], 3 * to.width(), to.row(row));
    }
  };
  Picture result(x.kept, y.kept);
  // The order shows in the bytes. Since version 13, Pillow starts with the height if that loses
  // over twice as many pixels as the width.
  if (y.length - y.stretched > std::max<int64_t>(2 * (x.length - x.stretched), 0)) {
    const int64_t left = across.first.front();
    Picture low(across.end() - left, y.kept);
    mix(picture, left, 0, low);
    for (int64_t& first : across.first) first -= left;
    along_rows(low, 0, across, result);
  } else {
    const int64_t top = down.first.front();
    Picture narrow(x.kept, down.end() - top);
    along_rows(picture, top, across, narrow);
    mix(narrow, 0, top, result);
  }
  return result;
}

}  // namespace lockstep::apps::pictures
