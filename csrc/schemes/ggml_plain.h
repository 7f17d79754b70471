// llama.cpp's types whose block is a single run of 32 weights, with evenly spaced codes. See ggml.h.
#pragma once

#include "schemes/ggml_searches.h"

namespace fastconv::ggml {

// Codes of 4 or 5 bits: a word of fifth bits, if any, and then nibbles.
template <int Bits>
struct Nibbles {
  static constexpr int kTopBytes = Bits == 5 ? 4 : 0;
  static constexpr int kBytes = kTopBytes + 16;

  static FASTCONV_INLINE void pack(uint8_t* bytes, const uint8_t* codes) {
    for (int byte = 0; byte < kTopBytes; ++byte) {
      // The product brings the fifth bits of eight codes together in its top byte.
      const uint64_t fifth_bits = load<uint64_t>(codes + 8 * byte) >> 4 & 0x0101010101010101;
      bytes[byte] = uint8_t(fifth_bits * 0x0102040810204080 >> 56);
    }
    BitFields<32, 4, 16>::pack(bytes + kTopBytes, codes);
  }

  static FASTCONV_INLINE int32_t code(const uint8_t* bytes, int half, int j) {
    const int32_t nibble = bytes[kTopBytes + j] >> 4 * half & 15;
    if constexpr (Bits == 5) return nibble | int32_t(load<uint32_t>(bytes) >> (16 * half + j) & 1) << 4;
    return nibble;
  }
};

// An fp16 scale, and signed bytes.
struct Q8_0 : Blocks<32, 34, 32, false> {
  static constexpr char kName[] = "q8_0";
  static constexpr int kStretch = 32;

  template <class F>
  static FASTCONV_INLINE Fit<F> fit(const F* weights) {
    const F scale = largest_size<kRun>(weights) / 127.0f;
    return {scale, 0.0f, inverse(scale), 0.0f, 0.0f};
  }

  template <class Weights, class Fits>
  static FASTCONV_INLINE uint32_t encode(Weights weights, const Fits& fits, int first, uint8_t*,
                                         uint8_t* __restrict block) {
    const float factor = fits.factor[first];
    for (int i = 0; i < kRun; ++i) {
      // Halves round away from zero. Adding exactly 0.5 would also carry the float just below it up.
      const float scaled = weights[i] * factor;
      block[2 + i] = uint8_t(int32_t(scaled + __builtin_copysignf(0x1.fffffep-2f, scaled)));
    }
    uint32_t faults = 0;
    store_half(block, fits.numbers[kScale][first], faults);
    return faults;
  }

  static FASTCONV_INLINE float weight(const uint8_t* block, int, int j) {
    return float(int8_t(block[2 + j])) * load_half(block);
  }
};

// An fp16 scale, which gives the extreme weight a code near 0, and codes that count from the middle.
template <int Bits, bool Weighted>
struct Centred : Blocks<32, 2 + Nibbles<Bits>::kBytes, 32, Weighted> {
  static constexpr int kRun = 32, kStretch = 16, kMiddle = 1 << (Bits - 1);
  static constexpr int kVectors = Weighted ? 2 : 1;
  static constexpr Spread kSpread{kWholeRow, 1};

  template <class F>
  static FASTCONV_INLINE Fit<F> fit(const F* weights) {
    const F scale = extreme<kRun>(weights) / float(-kMiddle);
    return {scale, 0.0f, inverse(scale), 0.0f, 0.0f};
  }

  template <class F>
  static FASTCONV_INLINE Fit<F> fit(const F* weights, const F* importance) {
    return fit_centred<kRun>(weights, importance, kMiddle);
  }

  template <class Weights, class Fits>
  static FASTCONV_INLINE uint32_t encode(Weights weights, const Fits& fits, int first,
                                         uint8_t* __restrict codes, uint8_t* __restrict block) {
    const float scale = fits.numbers[kScale][first], factor = fits.factor[first];
    if constexpr (Weighted) {
      centred_codes<kRun, kMiddle>(codes, weights, 0, 0, factor);
    } else {
      const bool too_small =
          factor == 0 && scale != 0;  // llama.cpp's products are then infinite, and give 0.
      const float bias = too_small ? 0 : kMiddle + 0.5f;
      for (int i = 0; i < kRun; ++i)
        codes[i] = at_most(uint8_t(int32_t(weights[i] * factor + bias)), uint8_t(2 * kMiddle - 1));
    }
    Nibbles<Bits>::pack(block + 2, codes);
    uint32_t faults = 0;
    store_half(block, scale, faults);
    return faults;
  }

  static FASTCONV_INLINE float weight(const uint8_t* block, int stretch, int j) {
    return float(Nibbles<Bits>::code(block + 2, stretch, j) - kMiddle) * load_half(block);
  }
};

// An fp16 scale, about the least weight in fp16, and codes that count from it.
template <int Bits, bool Weighted>
struct FromLeast : Blocks<32, 4 + Nibbles<Bits>::kBytes, 32, Weighted> {
  static constexpr int kRun = 32, kStretch = 16, kTop = (1 << Bits) - 1;
  static constexpr int kVectors = Weighted ? 2 : 1;
  static constexpr Spread kSpread{kWholeRow, 1};

  template <class F>
  static FASTCONV_INLINE Fit<F> fit(const F* weights) {
    F low, high;
    find_range<kRun>(weights, low, high);
    const F scale = (high - low) / float(kTop);
    return {scale, -low, inverse(scale), low, 0.0f};
  }

  template <class F>
  static FASTCONV_INLINE Fit<F> fit(const F* weights, const F* importance) {
    return fit_shifted<kRun>(weights, importance, weighted_trials(kTop));
  }

  template <class Weights, class Fits>
  static FASTCONV_INLINE uint32_t encode(Weights weights, const Fits& fits, int first,
                                         uint8_t* __restrict codes, uint8_t* __restrict block) {
    const float origin = fits.origin[first], factor = fits.factor[first];
    for (int i = 0; i < kRun; ++i) {
      const float exact = (weights[i] - origin) * factor;
      codes[i] = uint8_t(Weighted ? nearest_within(exact, 0, kTop) : at_most(int32_t(exact + 0.5f), kTop));
    }
    Nibbles<Bits>::pack(block + 4, codes);
    uint32_t faults = 0;
    store_half(block, fits.numbers[kScale][first], faults);
    store_half(block + 2, -fits.numbers[kShift][first], faults);
    return faults;
  }

  static FASTCONV_INLINE float weight(const uint8_t* block, int stretch, int j) {
    return float(Nibbles<Bits>::code(block + 4, stretch, j)) * load_half(block) + load_half(block + 2);
  }
};

struct Q4_0 : Centred<4, false> {
  static constexpr char kName[] = "q4_0";
};

struct WeightedQ4_0 : Centred<4, true> {
  static constexpr char kName[] = "q4_0-weighted";
};

struct Q5_0 : Centred<5, false> {
  static constexpr char kName[] = "q5_0";
};

struct WeightedQ5_0 : Centred<5, true> {
  static constexpr char kName[] = "q5_0-weighted";
};

struct Q4_1 : FromLeast<4, false> {
  static constexpr char kName[] = "q4_1";
};

struct WeightedQ4_1 : FromLeast<4, true> {
  static constexpr char kName[] = "q4_1-weighted";
};

struct Q5_1 : FromLeast<5, false> {
  static constexpr char kName[] = "q5_1";
};

struct WeightedQ5_1 : FromLeast<5, true> {
  static constexpr char kName[] = "q5_1-weighted";
};

}  // namespace fastconv::ggml
