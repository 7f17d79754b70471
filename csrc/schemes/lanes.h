// What a search for scales may do with its numbers, besides arithmetic and comparisons.
//
// A search is written once, for a type F. That is a float on a GPU. On a CPU it is the Numbers of
// cpu/lanes.h, which has these same functions, and another run of weights in each lane. No sum crosses lanes,
// so each keeps the order, and the bits, of the scalar code.
#pragma once

#include "core/transform.h"

// Arrays of a run must be registers on a GPU, which takes loops that are unrolled in full.
#ifdef __CUDA_ARCH__
#define FASTCONV_UNROLL_RUN _Pragma("unroll")
#define FASTCONV_KEEP_LOOP _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define FASTCONV_UNROLL_RUN
#define FASTCONV_KEEP_LOOP
#else
#define FASTCONV_UNROLL_RUN _Pragma("GCC unroll 2")
#define FASTCONV_KEEP_LOOP _Pragma("GCC unroll 1")
#endif

// On a CPU the schemes share one copy of a search, which is private to its instruction set.
#ifdef __CUDACC__
#define FASTCONV_SEARCH FASTCONV_INLINE
#else
#define FASTCONV_SEARCH static __attribute__((noinline))
#endif

namespace fastconv {

// Adding this to a number below 2^22 leaves the nearest integer, plus 2^22, in the mantissa.
constexpr float kShifter = 0x1.8p23f;

FASTCONV_INLINE void store_lanes(float* first, float value) { *first = value; }

FASTCONV_INLINE float choose(bool condition, float yes, float no) { return condition ? yes : no; }

FASTCONV_INLINE bool any(bool condition) { return condition; }

FASTCONV_INLINE float square_root(float value) { return __builtin_sqrtf(value); }

// Of a magnitude below 2^22. The sign of a zero is not defined.
FASTCONV_INLINE float nearest_whole(float value) { return value + kShifter - kShifter; }

// Keeps some bits, and then sets some.
FASTCONV_INLINE float with_bits(float value, uint32_t kept, uint32_t set) {
  return as_float((as_bits(value) & kept) | set);
}

// One of 16 floats, by an index to which kShifter was added.
FASTCONV_INLINE float look_up(const float* table, float shifted) { return table[as_bits(shifted) & 15]; }

template <class F>
FASTCONV_INLINE F absolute(F value) {
  return with_bits(value, 0x7FFFFFFF, 0);
}

template <class F>
FASTCONV_INLINE F within(F value, F low, F high) {
  return at_most(at_least(value, low), high);
}

}  // namespace fastconv
