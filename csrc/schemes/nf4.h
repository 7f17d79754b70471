// bitsandbytes' NF4, and the second step that its double quantization applies to the scales.
#pragma once

#include "schemes/codebooks.h"
#include "schemes/scheme.h"

#ifdef __CUDACC__
#define FASTCONV_UNROLL
#else
#define FASTCONV_UNROLL _Pragma("GCC unroll 8")
#endif

namespace fastconv {

FASTCONV_INLINE constexpr float nf4_midpoint(int index) {
  return (kNf4Values[index] + kNf4Values[index + 1]) / 2;
}

#ifdef FASTCONV_GPU
// [-1, 1] in steps of 1/16, each of which holds at most one midpoint. Only a NaN reaches those beyond 32.
struct Nf4Steps {
  struct alignas(8) Step {
    float next_midpoint;
    uint32_t midpoints_below;
  } steps[64];
};

FASTCONV_INLINE constexpr Nf4Steps nf4_steps() {
  Nf4Steps table{};
  for (int step = 0, below = 0; step < 64; ++step) {
    while (below < 15 && nf4_midpoint(below) < (float(step) - 16.5f) / 16) ++below;
    table.steps[step] = {below < 15 ? nf4_midpoint(below) : 2, uint32_t(below)};
  }
  return table;
}

FASTCONV_TABLE Nf4Steps kNf4Steps = nf4_steps();
#endif

struct Nf4 : ScaledGroups<64, 4, 4> {
  static constexpr char kName[] = "nf4";

  template <class W>
  static FASTCONV_INLINE Scaling scaling(float largest, float) {
    return {as_bits(largest), 1 / at_least(largest, 1e-38f)};
  }
  template <class W>
  static FASTCONV_INLINE uint32_t encode(Pair weights, float factor) {
    return code(weights.first * factor) << 4 | code(weights.second * factor);
  }

  // How many midpoints lie below. A tie takes the lower code.
  template <int From = 0>
  static FASTCONV_INLINE uint32_t code(float value) {
#ifdef FASTCONV_GPU
    const Nf4Steps::Step step = kNf4Steps.steps[as_bits(fmaf(value, 16, 0x1.8p23f + 16)) & 63];
    return step.midpoints_below + (value > step.next_midpoint);
#else
    if constexpr (From == 15)
      return 0;
    else
      return uint32_t(value > nf4_midpoint(From)) + code<From + 1>(value);
#endif
  }
};

// Its weights are NF4's scales, less their mean.
struct Nf4Scales : ScaledRows<8, 4> {
  static constexpr char kName[] = "nf4-scales";
  static constexpr bool kCentred = true;

  template <class W>
  static FASTCONV_INLINE Scaling scaling(float largest, float) {
    return {as_bits(largest), largest == 0 ? 0 : 1 / largest};
  }
  template <class W>
  static FASTCONV_INLINE uint32_t encode(Pair weights, float factor) {
    const uint32_t both = code(weights.second * factor) << 8 | code(weights.first * factor);
    return factor == 0 ? 0 : both;
  }

  static FASTCONV_INLINE uint32_t code(float value) {
    const float unit = at_most(at_least(value, -1.0f), 1.0f);
    const float snapped = -1 + 2 * float(int32_t((unit + 1) * 0.5f * 65535 + 0.5f)) / 65535;
    uint32_t found = 0;
    FASTCONV_UNROLL
    for (uint32_t step = 128; step; step /= 2) {
      const float midpoint = 0.5f * (kNestedValues[found + step - 1] + kNestedValues[found + step]);
      found += select(snapped > midpoint, step, 0);
    }
    return found;
  }
};

}  // namespace fastconv
