// NVFP4: E2M1 values, and an E4M3 scale for every 16, which the tensor's global scale divides.
#pragma once

#include "schemes/codes.h"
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

}  // namespace fastconv
