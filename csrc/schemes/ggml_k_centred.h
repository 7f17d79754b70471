// llama.cpp's K types whose codes count from the middle: blocks of 16 runs of 16 weights, each with a signed
// scale that is itself quantized. See ggml.h.
#pragma once

#include "schemes/ggml_searches.h"

namespace fastconv::ggml {

// A block holds the codes' third bits, their low two, the low four and top two bits of the scales, which
// count from 32, and the scales' fp16 unit.
template <bool Weighted>
struct ThreeBitK : Blocks<256, 110, 16, Weighted> {
  static constexpr int kRun = 16, kStretch = 16, kRuns = 16, kCounted = 1, kVectors = 2;
  static constexpr int kLowBitsAt = 32, kScalesAt = 96, kScaleTopsAt = 104, kUnitAt = 108;
  static constexpr Spread kSpread{256, 2};
  using ThirdBits = BitFields<256, 1, 32>;
  using LowBits = BitFields<256, 2, 32>;
  using Scales = BitFields<16, 4, 8>;
  using ScaleTops = BitFields<16, 2, 4>;

  // Returns the scale. A weight's error counts with its square.
  template <class F>
  static FASTCONV_INLINE F find_codes(F* codes, const F* weights) {
    F squares[kRun];
    find_squares<kRun>(squares, weights);
    const F peak = extreme<kRun>(weights), factor = -4.0f / peak;
    const auto empty = absolute(peak) < kNegligible;
    FASTCONV_UNROLL_RUN
    for (int i = 0; i < kRun; ++i) {
      codes[i] = choose(empty, -4.0f, nearest_whole(within<F>(factor * weights[i], -4.0f, 3.0f)));
      squares[i] = choose(empty, 0.0f, squares[i]);
    }
    return refine<kRun, false>(codes, weights, squares, -4, 3);
  }

  template <class F>
  static FASTCONV_INLINE Fit<F> fit(const F* weights) {
    F codes[kRun];
    return {find_codes(codes, weights), 0.0f, 0.0f, 0.0f, 0.0f};
  }

  template <class F>
  static FASTCONV_INLINE Fit<F> fit(const F* weights, const F* importance) {
    return fit_centred<kRun>(weights, importance, 4);
  }

  template <class F>
  static FASTCONV_INLINE F count_units(F* scales, const F* totals) {
    F unit, factor;
    if constexpr (Weighted) {
      const Fit<F> found = fit_centred<kRuns>(scales, totals, 32);
      unit = found.scale;
      factor = found.factor;
    } else {
      const F peak = extreme<kRuns>(scales);
      factor = choose(peak == 0.0f, 0.0f, -32.0f / peak);
      unit = choose(peak == 0.0f, 0.0f, 1.0f / factor);
    }
    FASTCONV_UNROLL_RUN
    for (int run = 0; run < kRuns; ++run)
      scales[run] = choose(factor == 0.0f, -32.0f, within<F>(nearest(factor * scales[run]), -32.0f, 31.0f));
    return unit;
  }

  static FASTCONV_INLINE float stored_scale(const uint8_t* block, int run) {
    const int32_t units = Scales::get(block + kScalesAt, run) | ScaleTops::get(block + kScaleTopsAt, run)
                                                                    << 4;
    return load_half(block + kUnitAt) * float(units - 32);
  }

  // A run whose stored scale is 0 keeps the codes of its fit. That is rare, so they are found again.
  template <class Weights, class Code>
  static FASTCONV_INLINE void refit_codes(Code* __restrict codes, Weights weights, int at) {
    float run[kRun], found[kRun];
    FASTCONV_UNROLL_RUN
    for (int i = 0; i < kRun; ++i) run[i] = weights[at + i];
    find_codes(found, run);
    FASTCONV_UNROLL_RUN
    for (int i = 0; i < kRun; ++i) codes[at + i] = Code(int32_t(found[i]) + 4);
  }

  template <class Weights, class Fits, class Code>
  static FASTCONV_INLINE uint32_t encode(Weights weights, const Fits& fits, int first, Code* __restrict codes,
                                         uint8_t* __restrict block) {
    uint32_t faults = 0;
    store_half(block + kUnitAt, fits.units[kScale][first], faults);
    const float unit = load_half(block + kUnitAt), *counts = fits.numbers[kScale] + first;
    for (int run = 0; run < kRuns; ++run) codes[run] = Code(int32_t(counts[run]) + 32);
    Scales::pack(block + kScalesAt, codes);
    ScaleTops::pack(block + kScaleTopsAt, codes, 4);
    FASTCONV_KEEP_LOOP
    for (int run = 0; run < kRuns; ++run) {
      const float scale = unit * counts[run];
      if (!Weighted && scale == 0) {
        refit_codes(codes, weights, run * kRun);
      } else {
        centred_codes<kRun, 4>(codes, weights, run * kRun, scale, fits.factor[first + run]);
      }
    }
    ThirdBits::pack(block, codes, 2);
    LowBits::pack(block + kLowBitsAt, codes);
    return faults;
  }

  static FASTCONV_INLINE float weight(const uint8_t* block, int run, int j) {
    const int32_t code =
        LowBits::get(block + kLowBitsAt, run * kRun, j) | ThirdBits::get(block, run * kRun, j) << 2;
    return stored_scale(block, run) * float(code - 4);
  }
};

// A block holds the codes' low four bits, their top two, the scales as signed bytes, and their fp16 unit.
template <bool Weighted>
struct SixBitK : Blocks<256, 210, 16, Weighted> {
  static constexpr int kRun = 16, kStretch = 16, kRuns = 16, kCounted = 1, kVectors = 2;
  static constexpr int kTopBitsAt = 128, kScalesAt = 192, kUnitAt = 208;
  using LowBits = BitFields<256, 4, 64>;
  using TopBits = BitFields<256, 2, 32>;

  template <class F>
  static FASTCONV_INLINE Fit<F> fit(const F* weights) {
    F squares[kRun];
    find_squares<kRun>(squares, weights);
    return fit(weights, squares);
  }

  template <class F>
  static FASTCONV_INLINE Fit<F> fit(const F* weights, const F* importance) {
    return fit_centred<kRun>(weights, importance, 32);
  }

  // The unit is 0 only in an empty block.
  template <class F>
  static FASTCONV_INLINE F count_units(F* scales, const F*) {
    const F peak = extreme<kRuns>(scales), factor = -128.0f / peak;
    FASTCONV_UNROLL_RUN
    for (int run = 0; run < kRuns; ++run) scales[run] = at_most(nearest(factor * scales[run]), F(127.0f));
    return choose(absolute(peak) < kNegligible, 0.0f, 1.0f / factor);
  }

  static FASTCONV_INLINE float stored_scale(const uint8_t* block, int run) {
    return load_half(block + kUnitAt) * float(int8_t(block[kScalesAt + run]));
  }

  template <class Weights, class Fits, class Code>
  static FASTCONV_INLINE uint32_t encode(Weights weights, const Fits& fits, int first, Code* __restrict codes,
                                         uint8_t* __restrict block) {
    if (fits.units[kScale][first] == 0) {
      for (int i = 0; i < kUnitAt + 2; ++i) block[i] = 0;
      return 0;
    }
    uint32_t faults = 0;
    store_half(block + kUnitAt, fits.units[kScale][first], faults);
    for (int run = 0; run < kRuns; ++run)
      block[kScalesAt + run] = uint8_t(int32_t(fits.numbers[kScale][first + run]));
    FASTCONV_KEEP_LOOP
    for (int run = 0; run < kRuns; ++run)
      centred_codes<kRun, 32>(codes, weights, run * kRun, stored_scale(block, run), fits.factor[first + run]);
    LowBits::pack(block, codes);
    TopBits::pack(block + kTopBitsAt, codes, 4);
    return faults;
  }

  static FASTCONV_INLINE float weight(const uint8_t* block, int run, int j) {
    const int32_t code = LowBits::get(block, run * kRun, j) | TopBits::get(block + kTopBitsAt, run * kRun, j)
                                                                  << 4;
    return stored_scale(block, run) * float(code - 32);
  }
};

struct Q3_K : ThreeBitK<false> {
  static constexpr char kName[] = "q3_k";
};

struct WeightedQ3_K : ThreeBitK<true> {
  static constexpr char kName[] = "q3_k-weighted";
};

struct Q6_K : SixBitK<false> {
  static constexpr char kName[] = "q6_k";
};

struct WeightedQ6_K : SixBitK<true> {
  static constexpr char kName[] = "q6_k-weighted";
};

}  // namespace fastconv::ggml
