// Shortcuts for groups of 16-bit weights, where the compiler's own vectors are too slow. Part of quantize.h.
#pragma once

#include "cpu/simd.h"
#include "schemes/nvfp4.h"

#ifdef __AVX2__
namespace fastconv::cpu {
namespace {

typedef int16_t Halves __attribute__((vector_size(32)));

// The largest magnitude of each of 8 groups. Each round halves the candidates and puts two vectors into one.
template <int Size>
FASTCONV_INLINE void largest_of_eight(const char* src, uint32_t* largest) {
  __m256i sizes[8];
  for (int group = 0; group < 8; ++group) {
    Halves most = {};
    for (int i = 0; i < Size; i += 16) {
      const Halves next = load<Halves>(src + 2 * (group * Size + i)) & 0x7FFF;
      most = i == 0 ? next : at_least(next, most);
    }
    sizes[group] = __m256i(most);
  }
  for (int i = 0; i < 4; ++i) {
    const __m256i a = sizes[2 * i], b = sizes[2 * i + 1];
    sizes[i] = _mm256_max_epi16(_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b));
  }
  for (int i = 0; i < 2; ++i) {
    const __m256i a = sizes[2 * i], b = sizes[2 * i + 1];
    sizes[i] = _mm256_max_epi16(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
  }
  const __m256i a = sizes[0], b = sizes[1];
  const __m256i both = _mm256_max_epi16(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
  const __m128i all = _mm_max_epi16(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
  store(largest, _mm256_cvtepu16_epi32(all));
}

// NVFP4 without its division. A tensor has only 127 scales, and under each a code is the number of thresholds
// that a weight's magnitude exceeds. The thresholds are found by asking the scheme itself.
template <class W>
class Nvfp4Thresholds {
 public:
  explicit Nvfp4Thresholds(float global_scale) {
    float factors[kScales];
    for (uint32_t scale = 0; scale < kScales; ++scale) factors[scale] = Nvfp4::factor(scale, global_scale);
    // A negative weight gets the codes 0 and 8 to 15, in that order.
    for (uint32_t level = 0; level < 8; ++level) {
      uint32_t below[kScales] = {};
      for (uint32_t step = 1 << 14; step; step /= 2) {
        for (int scale = 0; scale < kScales; ++scale) {
          const uint32_t size = at_most(below[scale] + step, W::narrow(kInfinityBits));
          const uint32_t code = Nvfp4::encode<W>({-as_float(W::widen(size)), 0}, factors[scale]) & 15;
          below[scale] += select(code < 8 + level, step, 0);
        }
      }
      for (int scale = 0; scale < kScales; ++scale) twice_[scale][level] = int32_t(below[scale] * 0x10001);
    }
  }

  // Four groups, given their stored scales.
  FASTCONV_INLINE void encode_four(char* dst, const char* src, const uint32_t* scales) const {
    __m256i codes[4];
    for (int group = 0; group < 4; ++group) {
      const int32_t* thresholds = twice_[scales[group] % kScales];
      const auto threshold = [&](int level) { return Halves(_mm256_set1_epi32(thresholds[level])); };
      const Halves weights = load<Halves>(src + 32 * group), sizes = weights & 0x7FFF;
      Halves code = ((weights ^ int16_t(0x8000)) > threshold(0)) & 8;
      for (int level = 1; level < 8; ++level) code -= sizes > threshold(level);
      codes[group] = __m256i(code);
    }
    const __m256i nibbles = _mm256_set1_epi16(0x1001);
    const __m256i bytes =
        _mm256_packus_epi16(_mm256_maddubs_epi16(_mm256_packus_epi16(codes[0], codes[1]), nibbles),
                            _mm256_maddubs_epi16(_mm256_packus_epi16(codes[2], codes[3]), nibbles));
    store(dst, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }

 private:
  static constexpr int kScales = 128;
  int32_t twice_[kScales][8];  // Each threshold in both halves, which a load can broadcast.
};

}  // namespace
}  // namespace fastconv::cpu
#endif
