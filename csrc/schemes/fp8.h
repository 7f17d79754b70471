// FP8: E4M3 values with a scale for each row, as in compressed-tensors, or for each square, as in
// transformers.
#pragma once

#include "schemes/rounding.h"

namespace fastconv {

struct Fp8 : ScaledRows<8, kLikeWeights> {
  static constexpr char kName[] = "fp8";

  template <class W>
  static FASTCONV_INLINE Scaling scaling(float largest, float) {
    return divided_scaling<W>(largest, 448);
  }
  template <class W>
  static FASTCONV_INLINE uint32_t encode(Pair weights, float scale) {
    return e4m3_codes(quotients<W>(weights, scale));
  }
};

struct Fp8Block : ScaledSquares<128, 8, 4> {
  static constexpr char kName[] = "fp8-block";

  template <class W>
  static FASTCONV_INLINE Scaling scaling(float largest, float) {
    const float exact = 1 / largest * 448;
    // Infinite for a block of zeros, and for one so tiny that it is zero in effect.
    const float factor = magnitude(as_bits(exact)) >= kInfinityBits ? 1 : exact;
    return {as_bits(1 / factor), factor};
  }
  template <class W>
  static FASTCONV_INLINE uint32_t encode(Pair weights, float factor) {
    return e4m3_codes(weights * factor);
  }
};

}  // namespace fastconv
