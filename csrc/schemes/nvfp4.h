// NVFP4: E2M1 values, and an E4M3 scale for every 16, which the tensor's global scale divides.
#pragma once

#include "schemes/codes.h"
#include "schemes/lanes.h"
#include "schemes/rounding.h"

namespace fastconv {

struct Nvfp4 : ScaledGroups<16, 4, 1> {
  static constexpr char kName[] = "nvfp4";
  static constexpr uint32_t kOneEighth = 0x20;  // Stands in for a scale that rounds to zero.

  template <class W>
  static FASTCONV_INLINE Scaling scaling(float largest, float global_scale) {
    const uint32_t nearest = e4m3_code(global_scale * rounded<W>(largest / 6));
    const uint32_t code = select(nearest == 0, kOneEighth, nearest);
    return {code, factor(code, global_scale)};
  }
  static FASTCONV_INLINE float factor(uint32_t code, float global_scale) {
    return E4m3::value(code, nullptr) / global_scale;
  }
  template <class W>
  static FASTCONV_INLINE uint32_t encode(Pair weights, float scale) {
    return e2m1_codes({weights.first / scale, weights.second / scale}, 0);
  }
};

// Stored alike, but a group gets the scale with the least squared error, from 2 codes below the usual one
// to 6 above. Of equals it keeps the usual one, or else the smallest.
struct Nvfp4Search : Nvfp4 {
  static constexpr char kName[] = "nvfp4-search";
  static constexpr bool kSearches = true;
  static constexpr int kBelow = 2, kAbove = 6;
  static constexpr float kLeastScale = 0x1p-9f, kLargestScale = 448;
  // A larger value would be clipped by more than a quarter of 6, which is the most that rounding moves one.
  static constexpr float kLargestClipped = 7.5f;

  template <class W>
  static FASTCONV_INLINE Scaling scaling(float largest, float global_scale) {
    return scaling_by(at_least(global_scale * largest / 6, kLeastScale), global_scale);
  }
  static FASTCONV_INLINE Scaling scaling_by(float scale, float global_scale) {
    const uint32_t code = e4m3_code(scale);
    return {code, factor(code, global_scale)};
  }

  // The distance from a scale to the next larger one.
  template <class F>
  static FASTCONV_INLINE F step_above(F scale) {
    return at_least(with_bits(scale, kInfinityBits, 0) * 0.125f, F(kLeastScale));
  }

  template <class F>
  static FASTCONV_INLINE F error_of(const F* sizes, F scale) {
    const F inverse = 1.0f / scale;
    F error = 0.0f;
    FASTCONV_UNROLL_RUN
    for (int i = 0; i < kUnit.columns; ++i) {
      const F exact = sizes[i] * inverse, clipped = at_most(exact, F(6.0f));
      const F shifter =
          at_least(with_bits(clipped, kInfinityBits, 0), F(1.0f)) * 0x1p22f;  // As small_float's.
      const F difference = clipped + shifter - shifter - exact;
      error += difference * difference;
    }
    return error * (scale * scale);
  }

  template <class F>
  static FASTCONV_INLINE F search(const F* weights, F usual, float global_scale) {
    F sizes[kUnit.columns], largest = 0.0f;
    FASTCONV_UNROLL_RUN
    for (int i = 0; i < kUnit.columns; ++i) {
      sizes[i] = absolute(weights[i]) * global_scale;
      largest = at_least(sizes[i], largest);
    }
    F best = usual, least_error = error_of(sizes, usual), scale = usual;
    // Just below a power of two, the steps are half as large.
    for (int i = 0; i < kBelow; ++i) scale = scale - step_above(scale * 0.99f);
    FASTCONV_KEEP_LOOP
    for (int trial = -kBelow; trial <= kAbove; ++trial, scale += step_above(at_least(scale, F(0.0f)))) {
      if (trial == 0) continue;
      const F error = error_of(sizes, scale);
      const auto unfit =
          (scale < kLeastScale) | (scale > kLargestScale) | (largest > scale * kLargestClipped);
      const auto better = (!unfit) & (error < least_error);
      least_error = choose(better, error, least_error);
      best = choose(better, scale, best);
    }
    return best;
  }
};

}  // namespace fastconv
