// llama.cpp's types whose 4-bit codes stand for unevenly spaced values, in runs of 32. See ggml.h.
#pragma once

#include "schemes/codebooks.h"
#include "schemes/codes.h"
#include "schemes/ggml_searches.h"

namespace fastconv::ggml {

// The code of the nearest IQ4 value, plus kShifter. Cut into lengths of 13.6, the line has just one midpoint
// in each, so one comparison decides.
template <class F>
FASTCONV_INLINE F shifted_iq4_code(F exact) {
  const F lower = within<F>(exact * (1 / 13.6f) + 7.5f, 0.0f, 14.0f) + kShifter;
  return lower + choose(exact < look_up(kIq4Midpoints, lower), F(0.0f), F(1.0f));
}

// The first trial maps the extreme weight to 127, and the others near -127.
template <class F>
FASTCONV_SEARCH Fit<F> fit_iq4(const F* weights, const F* importance) {
  const F peak = extreme<32>(weights);
  BestScale<F> best;
  FASTCONV_KEEP_LOOP
  for (int trial = 0; trial < 16; ++trial) {
    const F factor = trial == 0 ? 1.0f / (peak / 127.0f) : float(trial - 8 - 127) / peak;
    F sum_qw = 0.0f, sum_qq = 0.0f;
    FASTCONV_UNROLL_RUN
    for (int i = 0; i < 32; ++i) {
      const F value = look_up(kIq4Values, shifted_iq4_code(factor * weights[i]));
      const F weighted = importance[i] * value;
      sum_qw += weighted * weights[i];
      sum_qq += weighted * value;
    }
    best.consider(trial == 0, factor, sum_qw, sum_qq);
  }
  return best.unless_empty(peak, 0.0f);
}

template <int Weights, int Bytes, bool Weighted>
struct Iq4 : Blocks<Weights, Bytes, 32, Weighted> {
  static constexpr int kRun = 32, kStretch = 16, kVectors = 2;
  static constexpr Spread kSpread{Weights, 2};
  using Packed = BitFields<Weights, 4, 16>;

  template <class F>
  static FASTCONV_INLINE Fit<F> fit(const F* weights) {
    F squares[kRun];
    find_squares<kRun>(squares, weights);
    return fit_iq4(weights, squares);
  }

  template <class F>
  static FASTCONV_INLINE Fit<F> fit(const F* weights, const F* importance) {
    return fit_iq4(weights, importance);
  }

  // Of one run. Its scale has not been rounded to fp16.
  template <class Source, class Code>
  static FASTCONV_INLINE void find_codes(Code* __restrict codes, Source weights, int run, float scale) {
    const float factor = scale != 0 ? 1 / scale : 0;
    FASTCONV_KEEP_LOOP
    for (int i = run * kRun; i < (run + 1) * kRun; ++i) {
      int32_t code = 15;
      for (int midpoint = 0; midpoint < 15; ++midpoint) code -= factor * weights[i] < kIq4Midpoints[midpoint];
      codes[i] = Code(code);
    }
  }
};

// An fp16 scale, and nibbles.
template <bool Weighted>
struct SmallIq4 : Iq4<32, 18, Weighted> {
  template <class Weights, class Fits, class Code>
  static FASTCONV_INLINE uint32_t encode(Weights weights, const Fits& fits, int first, Code* __restrict codes,
                                         uint8_t* __restrict block) {
    uint32_t faults = 0;
    store_half(block, fits.numbers[kScale][first], faults);
    SmallIq4::find_codes(codes, weights, 0, fits.numbers[kScale][first]);
    SmallIq4::Packed::pack(block + 2, codes);
    return faults;
  }

  static FASTCONV_INLINE float weight(const uint8_t* block, int stretch, int j) {
    return load_half(block) * kIq4Values[SmallIq4::Packed::get(block + 2, 16 * stretch, j)];
  }
};

// 8 runs. A block holds an fp16 unit, the top two and low four bits of the scales, which count from 32, and
// nibbles.
template <bool Weighted>
struct LargeIq4 : Iq4<256, 136, Weighted> {
  static constexpr int kRuns = 8, kCounted = 1, kScaleTopsAt = 2, kScalesAt = 4, kCodesAt = 8;
  using ScaleTops = BitFields<kRuns, 2, 1>;
  using Scales = BitFields<kRuns, 4, 1>;

  template <class F>
  static FASTCONV_INLINE F count_units(F* scales, const F*) {
    const F unit = -extreme<kRuns>(scales) / 32.0f, factor = choose(unit == 0.0f, 0.0f, 1.0f / unit);
    FASTCONV_UNROLL_RUN
    for (int run = 0; run < kRuns; ++run)
      scales[run] = within<F>(nearest(factor * scales[run]), -32.0f, 31.0f);
    return unit;
  }

  template <class Weights, class Fits, class Code>
  static FASTCONV_INLINE uint32_t encode(Weights weights, const Fits& fits, int first, Code* __restrict codes,
                                         uint8_t* __restrict block) {
    const float unit = fits.units[kScale][first], *counts = fits.numbers[kScale] + first;
    uint32_t faults = 0;
    store_half(block, unit, faults);
    for (int run = 0; run < kRuns; ++run) codes[run] = Code(int32_t(counts[run]) + 32);
    Scales::pack(block + kScalesAt, codes);
    ScaleTops::pack(block + kScaleTopsAt, codes, 4);
    FASTCONV_KEEP_LOOP
    for (int run = 0; run < kRuns; ++run) LargeIq4::find_codes(codes, weights, run, unit * counts[run]);
    LargeIq4::Packed::pack(block + kCodesAt, codes);
    return faults;
  }

  static FASTCONV_INLINE float weight(const uint8_t* block, int stretch, int j) {
    const int run = stretch / 2;
    const int32_t units = Scales::get(block + kScalesAt, run) | ScaleTops::get(block + kScaleTopsAt, run)
                                                                    << 4;
    const float value = kIq4Values[LargeIq4::Packed::get(block + kCodesAt, 16 * stretch, j)];
    return load_half(block) * float(units - 32) * value;
  }
};

// A byte with a power of two, and E2M1 nibbles. Unlike llama.cpp's, the quantizer keeps the sign of -0. So
// weights that were released as MXFP4 get their own codes back.
struct MXFP4 : Blocks<32, 17, 32, false> {
  static constexpr char kName[] = "mxfp4-blocks";
  static constexpr int kStretch = 16;
  using Packed = BitFields<32, 4, 16>;

  template <class F>
  static FASTCONV_INLINE Fit<F> fit(const F* weights) {
    return {largest_size<kRun>(weights), 0.0f, 0.0f, 0.0f, 0.0f};
  }

  template <class Weights, class Fits, class Code>
  static FASTCONV_INLINE uint32_t encode(Weights weights, const Fits& fits, int first, Code* __restrict codes,
                                         uint8_t* __restrict block) {
    const int32_t exponent = at_least(int32_t(as_bits(fits.numbers[kScale][first]) >> 23) - 2, 0);
    const float factor = as_float(uint32_t(254 - exponent) << 23);
    FASTCONV_KEEP_LOOP
    for (int i = 0; i < kRun; ++i) {
      const float weight = weights[i], size = absolute(weight) * factor;  // Halves go towards zero.
      const uint32_t code = (size > 0.25f) + (size > 0.75f) + (size > 1.25f) + (size > 1.75f) +
                            (size > 2.5f) + (size > 3.5f) + (size > 5.0f);
      codes[i] = Code(code | select((code != 0) | (weight == 0), as_bits(weight) >> 31 << 3, 0));
    }
    block[0] = uint8_t(exponent);
    Packed::pack(block + 1, codes);
    return 0;
  }

  // No byte stands for a NaN here, so the largest power is in range only when it is halved.
  static FASTCONV_INLINE float weight(const uint8_t* block, int stretch, int j) {
    const uint32_t exponent = block[0];
    const float half = as_float(select(exponent < 2, 0x200000 + 0x200000 * exponent, (exponent - 1) << 23));
    return 2 * E2m1OneZero::value(Packed::get(block + 1, 16 * stretch, j), nullptr) * half;
  }
};

struct IQ4_NL : SmallIq4<false> {
  static constexpr char kName[] = "iq4_nl";
};

struct WeightedIQ4_NL : SmallIq4<true> {
  static constexpr char kName[] = "iq4_nl-weighted";
};

struct IQ4_XS : LargeIq4<false> {
  static constexpr char kName[] = "iq4_xs";
};

struct WeightedIQ4_XS : LargeIq4<true> {
  static constexpr char kName[] = "iq4_xs-weighted";
};

}  // namespace fastconv::ggml
