// A stand-in for the conversion to fp16 that the kernels use. It shares no arithmetic with them.
#pragma once

#include "cuda_bf16.h"

struct __half2_raw {
  uint16_t x, y;
};

inline uint16_t shim_half(float value) {
  if (std::isnan(value)) return 0x7FFF;
  const double size = std::fmin(shim_round(std::fabs(value), 10, -14), 0x1p16);
  const int exponent = size < 0x1p-14 ? -14 : std::ilogb(size);
  return uint16_t(std::signbit(value) * 0x8000 + (exponent + 14) * 1024 +
                  int(std::ldexp(size, 10 - exponent)));
}

inline __half2_raw __floats2half2_rn(float first, float second) {
  return {shim_half(first), shim_half(second)};
}
