// A stand-in for the conversion to bf16 that the kernels use. It shares no arithmetic with them.
#pragma once

#include <cstring>

#include "cuda_runtime.h"

// The nearest multiple of the last place of a format, ties to even.
inline double shim_round(double value, int mantissa_bits, int least_exponent) {
  if (value == 0 || !std::isfinite(value)) return value;
  const int exponent = std::ilogb(value) < least_exponent ? least_exponent : std::ilogb(value);
  return std::ldexp(std::nearbyint(std::ldexp(value, mantissa_bits - exponent)), exponent - mantissa_bits);
}

struct __nv_bfloat162_raw {
  uint16_t x, y;
};

inline __nv_bfloat162_raw __floats2bfloat162_rn(float first, float second) {
  const float rounded[] = {float(shim_round(first, 7, -126)), float(shim_round(second, 7, -126))};
  uint16_t halves[4];
  memcpy(halves, rounded, sizeof halves);
  return {halves[1], halves[3]};
}
