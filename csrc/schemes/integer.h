// compressed-tensors' symmetric integers.
#pragma once

#include "schemes/rounding.h"

namespace fastconv {

struct Int8 : ScaledRows<8, kLikeWeights> {
  static constexpr char kName[] = "int8";

  template <class W>
  static FASTCONV_INLINE Scaling scaling(float largest, float) {
    return divided_scaling<W>(largest, 127.5f);
  }
  template <class W>
  static FASTCONV_INLINE uint32_t encode(Pair weights, float scale) {
    const Pair values = quotients<W>(weights, scale);
    return (nearest_integer(values.second, 128) & 0xFF) << 8 | (nearest_integer(values.first, 128) & 0xFF);
  }
};

// A code is its value plus 8.
template <int Group>
struct Int4 : ScaledGroups<Group, 4, kLikeWeights> {
  template <class W>
  static FASTCONV_INLINE Scaling scaling(float largest, float) {
    return divided_scaling<W>(largest, 7.5f);
  }
  template <class W>
  static FASTCONV_INLINE uint32_t encode(Pair weights, float scale) {
    const Pair values = quotients<W>(weights, scale);
    return (nearest_integer(values.second, 8) * 16 + nearest_integer(values.first, 8) + 0x88) & 0xFF;
  }
};

struct Int4By128 : Int4<128> {
  static constexpr char kName[] = "int4";
};
struct Int4By64 : Int4<64> {
  static constexpr char kName[] = "int4-64";
};
struct Int4By32 : Int4<32> {
  static constexpr char kName[] = "int4-32";
};

}  // namespace fastconv
