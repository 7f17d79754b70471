// What llama.cpp's block types share. Their bytes are those of its reference quantizers, built without FMA.
//
// A block is one or more runs of weights that share a scale. Each type has these steps, where F is as in
// lanes.h:
//
//   fit          finds a run's scale. A weighted type is also told how much each weight's error counts.
//   count_units  if a block has several runs: turns their scales, or their shifts, into whole numbers of a
//                unit, and returns that.
//   encode       turns a block's weights and fits into its bytes. `codes` is scratch, an integer for each
//   weight. weight       is the value of weight j in one stretch of a stored block. A stretch is kStretch
//   weights that
//                share a scale and lie in neighbouring bytes.
#pragma once

#include <type_traits>

#include "schemes/lanes.h"
#include "schemes/scheme.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace fastconv::ggml {

// A weighted type multiplies a column's importance by sqrt(weight^2 + share * mean), where the mean is that
// of the squares of `over` weights.
struct Spread {
  int over;
  float share;
};
constexpr int kWholeRow = -1;

template <int Weights, int Bytes, int Run, bool Weighted>
struct Blocks : PackedBlocks<Weights, Bytes> {
  static constexpr int kRun = Run, kRuns = Weights / Run;
  static constexpr bool kWeighted = Weighted;
  static constexpr Spread kSpread{0, 0};  // None: the importance is taken as it is.
  static constexpr int kCounted = 0;  // 1 if count_units applies to the scales, and 2 if to the shifts too.
  static constexpr int kVectors = 1;  // How many vectors of runs a CPU had best fit at once.
};

// A weight is about scale * code - shift. The best codes so far are factor * (weight - origin), rounded.
template <class F>
struct Fit {
  F scale, shift, factor, origin;
  F total;  // Of the weights' importance, if count_units needs it.
};

enum Number { kScale, kShift };

// Those of N runs, by run. A block's units are at its first.
template <int N>
struct Fits {
  float numbers[2][N], units[2][N], factor[N], origin[N], total[N];

  template <class F>
  FASTCONV_INLINE void put(int run, const Fit<F>& fit) {
    store_lanes(numbers[kScale] + run, fit.scale);
    store_lanes(numbers[kShift] + run, fit.shift);
    store_lanes(factor + run, fit.factor);
    store_lanes(origin + run, fit.origin);
    store_lanes(total + run, fit.total);
  }
};

// Weights of any float format. The branch is the same for all threads, and spares a kernel for each format.
struct StoredWeights {
  int64_t address;
  Element element;

  FASTCONV_INLINE float operator[](int index) const {
    if (element == Element::f32) return at<float>(index);
    const uint16_t bits = at<uint16_t>(index);
    return as_float(element == Element::bf16 ? BF16::widen(bits) : F16::widen(bits));
  }

  FASTCONV_INLINE StoredWeights from(int64_t index) const {
    return {address + index * width_of(element), element};
  }

  template <class T>
  FASTCONV_INLINE T at(int index) const {
#ifdef __CUDA_ARCH__  // There they are aligned, and a load that may not be takes one byte at a time.
    return reinterpret_cast<const T*>(address)[index];
#else
    return load<T>(reinterpret_cast<const char*>(address) + index * sizeof(T));
#endif
  }
};

FASTCONV_INLINE float sum_of_squares(StoredWeights weights, int count) {
  float sum = 0;
  FASTCONV_KEEP_LOOP
  for (int i = 0; i < count; ++i) sum += weights[i] * weights[i];
  return sum;
}

// Turns the step's sums for a run's columns into the importance of its weights. `squares` is summed over
// S's spread.
template <class S, class F>
FASTCONV_INLINE void weigh(F* importance, const F* weights, F squares, const Quantize& step) {
  constexpr Spread spread = S::kSpread;
  FASTCONV_UNROLL_RUN
  for (int i = 0; i < S::kRun; ++i) importance[i] = step.number > 0 ? importance[i] / step.number : F(1.0f);
  if constexpr (spread.over != 0) {
    const F typical = spread.share * squares / float(spread.over == kWholeRow ? step.columns : spread.over);
    FASTCONV_UNROLL_RUN
    for (int i = 0; i < S::kRun; ++i)
      importance[i] = importance[i] * square_root(typical + weights[i] * weights[i]);
  }
}

// No type reaches this size with fp16 scales, and well above it the sums of a fit would overflow.
constexpr int32_t kTooLargeBits = (127 + 30) << 23;

// A run of less than this counts as empty.
constexpr float kNegligible = 1e-15f;

// The `Fault` of weights whose largest magnitude has these fp32 bits.
FASTCONV_INLINE uint32_t fault_of(int32_t largest) {
  return select(largest >= kInfinityBits, kNotFinite, select(largest >= kTooLargeBits, kOverflowed, 0));
}

// 1 / scale, or 0 if that is infinite. Such a scale is 0 in fp16 anyway.
template <class F>
FASTCONV_INLINE F inverse(F scale) {
  const F factor = 1.0f / scale;
  return choose(absolute(factor) < as_float(kInfinityBits), factor, 0.0f);
}

template <int N, class F>
FASTCONV_INLINE F largest_size(const F* weights) {
  F largest = 0.0f;
  FASTCONV_UNROLL_RUN
  for (int i = 0; i < N; ++i) largest = at_least(absolute(weights[i]), largest);
  return largest;
}

// The first weight of the largest magnitude, with its sign. +0 if all are zero.
template <int N, class F>
FASTCONV_INLINE F extreme(const F* weights) {
  F found = 0.0f, largest = 0.0f;
  FASTCONV_UNROLL_RUN
  for (int i = 0; i < N; ++i) {
    found = choose(absolute(weights[i]) > largest, weights[i], found);
    largest = at_least(absolute(weights[i]), largest);
  }
  return found;
}

// Of +0 and -0, each is the one that comes first.
template <int N, class F>
FASTCONV_INLINE void find_range(const F* weights, F& low, F& high) {
  low = weights[0];
  high = weights[0];
  FASTCONV_UNROLL_RUN
  for (int i = 1; i < N; ++i) {
    low = at_most(weights[i], low);
    high = at_least(weights[i], high);
  }
}

template <int N, class F>
FASTCONV_INLINE void find_squares(F* squares, const F* weights) {
  FASTCONV_UNROLL_RUN
  for (int i = 0; i < N; ++i) squares[i] = weights[i] * weights[i];
}

// Like llama.cpp's rounding, this wraps from 2^22 on, and makes 0 of a NaN. Degenerate runs meet both.
template <class F>
FASTCONV_INLINE F nearest(F value) {
#ifdef __CUDA_ARCH__
  if (value != value) return 0;  // A GPU's NaN has another mantissa than a CPU's.
#endif
  return with_bits(value + kShifter, 0x7FFFFF, 0x4B000000) - kShifter;
}

FASTCONV_INLINE int32_t nearest_within(float value, int32_t low, int32_t high) {
  return within(int32_t(nearest(value)), low, high);
}

// What is left of a whole number when it is kept in an unsigned byte.
template <class F>
FASTCONV_INLINE F as_byte(F whole) {
  return with_bits(whole + kShifter, 0xFF, 0x4B000000) - 0x1p23f;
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

// `Count` fields of `Bits` bits. Every `Width` bytes hold that many in their lowest bits, the next ones above
// those, and so on.
template <int Count, int Bits, int Width>
struct BitFields {
  static constexpr int kBytes = Count * Bits / 8, kInByte = 8 / Bits, kMask = (1 << Bits) - 1;

  // The fields begin at bit `from` of each code.
  template <class Code>
  static FASTCONV_INLINE void pack(uint8_t* __restrict bytes, const Code* __restrict codes, int from = 0) {
    for (int start = 0; start < kBytes; start += Width, codes += Width * kInByte) {
      FASTCONV_KEEP_LOOP
      for (int j = 0; j < Width; ++j) {
        Code byte = 0;
        for (int k = 0; k < kInByte; ++k) byte |= Code((codes[k * Width + j] >> from & kMask) << k * Bits);
        bytes[start + j] = uint8_t(byte);
      }
    }
  }

  // Field first + j, where no multiple of Width lies between the two.
  static FASTCONV_INLINE int32_t get(const uint8_t* bytes, int first, int j = 0) {
    const int start = first / (Width * kInByte) * Width + first % Width;
    return bytes[start + j] >> first / Width % kInByte * Bits & kMask;
  }
};

}  // namespace fastconv::ggml
