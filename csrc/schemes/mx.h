// The microscaling formats: small floats, and a power of two for every 32.
#pragma once

#include "schemes/rounding.h"

namespace fastconv {

// `LargestExponent` is that of the values' format.
template <int CodeBits, int LargestExponent>
struct Microscaled : ScaledGroups<32, CodeBits, 1> {
  // compressed-tensors takes the next exponent once the significand reaches 1.75.
  template <class W>
  static FASTCONV_INLINE Scaling scaling(float largest, float) {
    const uint32_t biased = at_least(int32_t((as_bits(largest) + 0x200000) >> 23) - LargestExponent, 0);
    return {biased, as_float((254 - biased) << 23)};
  }
};

// The library rounds a scaled weight to the format of the weights. That is exact unless it underflows.
struct Mxfp4 : Microscaled<4, 2> {
  static constexpr char kName[] = "mxfp4";

  // What underflows to zero loses its sign.
  template <class W>
  static FASTCONV_INLINE uint32_t encode(Pair weights, float factor) {
    constexpr float kUnderflow = std::is_same_v<W, BF16> ? 0x1p-134f : std::is_same_v<W, F16> ? 0x1p-25f : 0;
    return e2m1_codes(weights * factor, -kUnderflow);
  }
};

struct Mxfp8 : Microscaled<8, 8> {
  static constexpr char kName[] = "mxfp8";

  template <class W>
  static FASTCONV_INLINE uint32_t encode(Pair weights, float factor) {
    return e4m3_codes(weights * factor);
  }
};

}  // namespace fastconv
