// The roundings that schemes are made of.
//
// They take weights in pairs, which a GPU converts with one instruction. CUDA sources define FASTCONV_GPU to
// get those instructions. The plain arithmetic beside them gives the same bits.
#pragma once

#include "schemes/scheme.h"

#ifdef FASTCONV_GPU
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#endif

namespace fastconv {

template <class W>
FASTCONV_INLINE float rounded(float value) {
  return as_float(W::round(as_bits(value)));
}

// The scale of compressed-tensors' plain schemes, which is stored in the format of the weights.
template <class W>
FASTCONV_INLINE Scaling divided_scaling(float largest, float divisor) {
  const float quotient = rounded<W>(largest / divisor);
  const float scale = quotient == 0 ? W::kEpsilon : quotient;
  return {W::narrow(as_bits(scale)), scale};
}

// weights / scale, rounded to the format of both, as torch does by computing in it.
//
// In bf16, one 8-bit significand over another is never close to having exactly 9 bits. So there is no tie to
// break, and a product with the reciprocal rounds the same way. A subnormal quotient may tie, but it is
// encoded as zero either way.
template <class W>
FASTCONV_INLINE Pair quotients(Pair weights, float scale) {
  if constexpr (std::is_same_v<W, BF16>) {
#ifdef FASTCONV_GPU
    const float boost = scale < 0x1p-100f ? 0x1p64f : 1;  // Keeps the reciprocal finite.
    const Pair exact = weights * boost * (1 / (scale * boost));
    const uint32_t both =
        bit_cast<uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(exact.first, exact.second)));
    return {as_float(both << 16), as_float(both & 0xFFFF0000)};
#else
    return {as_float((as_bits(weights.first / scale) + 0x8000) & 0xFFFF0000),
            as_float((as_bits(weights.second / scale) + 0x8000) & 0xFFFF0000)};
#endif
  } else {
    return {rounded<W>(weights.first / scale), rounded<W>(weights.second / scale)};
  }
}

// The code of a value's magnitude in a small float format, after limiting it to the largest. Adding a power
// of two whose last place is the code's last place makes the adder do the rounding, subnormals included.
template <int MantissaBits, int Bias, int32_t LargestBits>
FASTCONV_INLINE uint32_t small_float(float value) {
  constexpr int kDropped = 23 - MantissaBits, kLeastExponent = 128 - Bias;
  const int32_t size = at_most(magnitude(as_bits(value)), LargestBits);
  const uint32_t exponent = at_least(size & kInfinityBits, kLeastExponent << 23);
  const uint32_t shifter = exponent + (kDropped << 23);
  const uint32_t steps = as_bits(as_float(size) + as_float(shifter)) - shifter;
  return steps + (exponent >> kDropped) - (kLeastExponent << MantissaBits);
}

// Up to 448. A zero keeps its sign.
FASTCONV_INLINE uint32_t e4m3_code(float value) {
  return small_float<3, 7, 0x43E00000>(value) | (as_bits(value) >> 24 & 0x80);
}

FASTCONV_INLINE uint32_t e4m3_codes(Pair values) {
#if defined(FASTCONV_GPU) && !(defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890)
  return __nv_cvt_float2_to_fp8x2({values.first, values.second}, __NV_SATFINITE, __NV_E4M3);
#else
  return e4m3_code(values.second) << 8 | e4m3_code(values.first);
#endif
}

// Up to 6. Only what lies below `zero` gets a sign.
FASTCONV_INLINE uint32_t e2m1_code(float value, float zero) {
  return small_float<1, 1, 0x40C00000>(value) | select(value < zero, 8, 0);
}

FASTCONV_INLINE uint32_t e2m1_codes(Pair values, float zero) {
  return e2m1_code(values.second, zero) << 4 | e2m1_code(values.first, zero);
}

// The nearest integer in [-limit, limit), in the low bits of the result.
FASTCONV_INLINE uint32_t nearest_integer(float value, float limit) {
  return as_bits(at_most(at_least(value, -limit), limit - 1) + 0x1.8p23f);
}

}  // namespace fastconv
