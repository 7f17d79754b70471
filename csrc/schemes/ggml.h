// What llama.cpp's block types share. Their bytes are those of its reference quantizers, built without FMA.
//
// A block is one or more runs of weights that share a scale. Each type has three steps:
//
//   fit      finds a run's scale. F is a float on a GPU, and on a CPU a vector with another run in each
//            lane. No sum crosses lanes, so each keeps the order, and the bits, of the scalar code.
//   encode   turns a block's weights and fits into its bytes. `codes` is scratch, a byte for each weight.
//   weight   is the value of weight j in one stretch of a stored block. A stretch is kStretch weights that
//            share a scale and lie in neighbouring bytes.
#pragma once

#include <type_traits>

#include "schemes/scheme.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

// Arrays of a run must be registers on a GPU, which takes loops that are unrolled in full.
#ifdef __CUDA_ARCH__
#define FASTCONV_UNROLL_RUN _Pragma("unroll")
#elif defined(__CUDACC__)
#define FASTCONV_UNROLL_RUN
#else
#define FASTCONV_UNROLL_RUN _Pragma("GCC unroll 8")
#endif

namespace fastconv::ggml {

// A weight is about scale * code + offset. The best codes so far are factor * (weight - origin), rounded.
template <class F>
struct Fit {
  F scale, offset, factor, origin;
};

// No type reaches this size with fp16 scales, and well above it the sums of a fit would overflow.
constexpr int32_t kTooLargeBits = (127 + 30) << 23;

// The `Fault` of weights whose largest magnitude has these fp32 bits.
FASTCONV_INLINE uint32_t fault_of(int32_t largest) {
  return select(largest >= kInfinityBits, kNotFinite, select(largest >= kTooLargeBits, kOverflowed, 0));
}

template <class F>
using IntegerOf = std::conditional_t<std::is_same_v<F, float>, int32_t, decltype(F{} < F{})>;

template <class F>
FASTCONV_INLINE IntegerOf<F> size_bits(F value) {
  return bit_cast<IntegerOf<F>>(value) & 0x7FFFFFFF;
}

template <class F>
FASTCONV_INLINE F absolute(F value) {
  return bit_cast<F>(size_bits(value));
}

template <class F>
FASTCONV_INLINE F square_root(F value) {
  if constexpr (std::is_same_v<F, float>) {
    return __builtin_sqrtf(value);
  } else {
    for (size_t lane = 0; lane < sizeof value / sizeof(float); ++lane) value[lane] = square_root(value[lane]);
    return value;
  }
}

// The first weight of the largest magnitude, with its sign. +0 if all are zero.
template <int N, class F>
FASTCONV_INLINE F extreme(const F* weights) {
  F found{};
  IntegerOf<F> largest{};
  FASTCONV_UNROLL_RUN
  for (int i = 0; i < N; ++i) {
    found = size_bits(weights[i]) > largest ? weights[i] : found;
    largest = at_least(size_bits(weights[i]), largest);
  }
  return found;
}

// Of +0 and -0, each is the one that comes first.
template <int N, class F>
FASTCONV_INLINE void find_range(const F* weights, F& low, F& high) {
  low = high = weights[0];
  FASTCONV_UNROLL_RUN
  for (int i = 1; i < N; ++i) {
    low = at_most(weights[i], low);
    high = at_least(weights[i], high);
  }
}

// Adding this leaves the nearest integer, plus kIntegerBias, in the mantissa.
constexpr float kShifter = 0x1.8p23f;
constexpr int32_t kIntegerBias = 0x400000;

// Like llama.cpp's rounding, this wraps from 2^22 on, and makes 0 of a NaN. Degenerate runs meet both.
template <class F>
FASTCONV_INLINE IntegerOf<F> biased_nearest(F value) {
#ifdef __CUDA_ARCH__
  if (value != value) return kIntegerBias;  // A GPU's NaN has another mantissa than a CPU's.
#endif
  return bit_cast<IntegerOf<F>>(value + kShifter) & 0x7FFFFF;
}

FASTCONV_INLINE int32_t nearest(float value) { return biased_nearest(value) - kIntegerBias; }

FASTCONV_INLINE int32_t nearest_within(float value, int32_t low, int32_t high) {
  return at_most(at_least(nearest(value), low), high);
}

// The same as a float, in each lane.
template <int Low, int High, class F>
FASTCONV_INLINE F rounded_within(F value) {
  const IntegerOf<F> bias = IntegerOf<F>{} + kIntegerBias;
  const IntegerOf<F> mantissa = at_most(at_least(biased_nearest(value), bias + Low), bias + High);
  return bit_cast<F>(mantissa | 0x4B000000) - kShifter;
}

// One scale at a time is not vectorised, and F16's arithmetic would then cost as much as the block's codes.
FASTCONV_INLINE void store_half(uint8_t* address, float value, uint32_t& faults) {
#ifdef __F16C__
  const uint16_t half = _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
#else
  const uint16_t half = uint16_t(F16::narrow(as_bits(value)));
#endif
  faults |= select((half & 0x7C00) == 0x7C00, kOverflowed, 0);
  store(address, half);
}

FASTCONV_INLINE float load_half(const uint8_t* address) {
#ifdef __F16C__
  return _cvtsh_ss(load<uint16_t>(address));
#else
  return as_float(F16::widen(load<uint16_t>(address)));
#endif
}

// Byte j gets the low four bits of code j, and above them those of code j + Count.
template <int Count>
FASTCONV_INLINE void pack_nibbles(uint8_t* __restrict bytes, const uint8_t* __restrict codes) {
  for (int j = 0; j < Count; ++j) bytes[j] = uint8_t((codes[j] & 15) | codes[j + Count] << 4);
}

}  // namespace fastconv::ggml
