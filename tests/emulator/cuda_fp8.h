// A stand-in for the conversion to E4M3 that the kernels use. It shares no arithmetic with them.
#pragma once

#include "cuda_bf16.h"

struct float2 {
  float x, y;
};
enum __nv_saturation_t { __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3 };

inline uint16_t shim_e4m3(float value) {
  if (std::isnan(value)) return 0x7F;
  const double size = std::fmin(shim_round(std::fabs(value), 3, -6), 448);
  const int exponent = size < 0x1p-6 ? -6 : std::ilogb(size);
  return uint16_t(std::signbit(value) * 0x80 + (exponent + 6) * 8 + int(std::ldexp(size, 3 - exponent)));
}

inline uint16_t __nv_cvt_float2_to_fp8x2(float2 values, __nv_saturation_t, __nv_fp8_interpretation_t) {
  return uint16_t(shim_e4m3(values.y) << 8 | shim_e4m3(values.x));
}
