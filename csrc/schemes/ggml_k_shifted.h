// llama.cpp's K types with unsigned codes: blocks of 256 weights, whose runs each have a scale and a shift.
// Those are themselves quantized. See ggml.h.
#pragma once

#include "schemes/ggml_searches.h"

namespace fastconv::ggml {

// The largest number gets `top` units.
template <int N, class F>
FASTCONV_INLINE F count_by_largest(F* numbers, float top) {
  F largest = 0.0f;
  FASTCONV_UNROLL_RUN
  for (int i = 0; i < N; ++i) largest = at_least(numbers[i], largest);
  const F factor = choose(largest > 0.0f, top / largest, 0.0f);
  FASTCONV_UNROLL_RUN
  for (int i = 0; i < N; ++i) numbers[i] = as_byte(nearest(factor * numbers[i]));
  return largest / top;
}

// The largest gets about `top`: whatever gives the least error.
template <int N, class F>
FASTCONV_SEARCH F count_by_error(F* numbers, const F* importance, float top) {
  F largest = 0.0f, best_factor = 0.0f, least_error = 0.0f, counts[N];
  FASTCONV_UNROLL_RUN
  for (int i = 0; i < N; ++i) largest = at_least(numbers[i], largest);
  FASTCONV_KEEP_LOOP
  for (int trial = 0; trial < 9; ++trial) {
    int step = trial <= 4 ? trial - 5 : trial - 4;  // 0, -4 to -1, 1 to 4.
    if (trial == 0) step = 0;
    const F factor = (0.1f * float(step) + top) / largest, unit = 1.0f / factor;
    F error = 0.0f;
    FASTCONV_UNROLL_RUN
    for (int i = 0; i < N; ++i) {
      const F count = nearest(factor * numbers[i]);
      const F difference = numbers[i] - unit * (trial == 0 ? as_byte(count) : at_most(count, F(top)));
      error += importance[i] * difference * difference;
    }
    best_factor = trial == 0 ? factor : choose(error < least_error, factor, best_factor);
    least_error = trial == 0 ? error : at_most(error, least_error);
  }
  FASTCONV_UNROLL_RUN
  for (int i = 0; i < N; ++i) counts[i] = at_most(nearest(best_factor * numbers[i]), F(top));
  const F unit = refine<N, true>(counts, numbers, importance, -kShifter, top);
  const auto empty = largest < kNegligible;
  FASTCONV_UNROLL_RUN
  for (int i = 0; i < N; ++i) numbers[i] = choose(empty, 0.0f, counts[i]);
  return choose(empty, 0.0f, unit);
}

// A run's scale and shift each have up to `MostUnits`.
template <int Bits, int Bytes, int Run, int MostUnits, bool Weighted>
struct Shifted : Blocks<256, Bytes, Run, Weighted> {
  static constexpr int kStretch = Run, kTop = (1 << Bits) - 1, kCounted = 2, kVectors = 2;

  template <class F>
  static FASTCONV_INLINE F count_units(F* numbers, const F* totals) {
    if constexpr (Weighted)
      return count_by_error<256 / Run>(numbers, totals, MostUnits);
    else
      return count_by_largest<256 / Run>(numbers, MostUnits);
  }

  // Of one run, under its stored numbers. Where the scale is 0, they are the fit's.
  template <class Weights, class Code>
  static FASTCONV_INLINE void find_codes(Code* __restrict codes, Weights weights, int run, float scale,
                                         float shift, float factor, float origin) {
    FASTCONV_KEEP_LOOP
    for (int i = run * Run; i < (run + 1) * Run; ++i) {
      const float exact = scale != 0 ? (weights[i] + shift) / scale : factor * (weights[i] - origin);
      codes[i] = Code(nearest_within(exact, 0, kTop));
    }
  }
};

// 16 runs of 16. A block holds a byte with each run's scale and shift, the codes, and the two fp16 units.
template <bool Weighted>
struct TwoBitK : Shifted<2, 84, 16, 15, Weighted> {
  static constexpr int kRun = 16, kRuns = 16, kCodesAt = 16, kUnitsAt = 80;
  static constexpr Spread kSpread{256, 1};
  using Packed = BitFields<256, 2, 32>;

  template <class F>
  static FASTCONV_INLINE Fit<F> fit(const F* weights) {
    F importance[kRun];
    FASTCONV_UNROLL_RUN
    for (int i = 0; i < kRun; ++i) importance[i] = absolute(weights[i]);
    return fit_shifted<kRun, false>(weights, importance, {3, -0.5f, 0.1f, 16});
  }

  template <class F>
  static FASTCONV_INLINE Fit<F> fit(const F* weights, const F* importance) {
    return fit_shifted<kRun>(weights, importance, weighted_trials(3));
  }

  static FASTCONV_INLINE float stored_number(const uint8_t* block, int which, int run) {
    return load_half(block + kUnitsAt + 2 * which) * float(block[run] >> 4 * which & 15);
  }

  template <class Weights, class Fits, class Code>
  static FASTCONV_INLINE uint32_t encode(Weights weights, const Fits& fits, int first, Code* __restrict codes,
                                         uint8_t* __restrict block) {
    uint32_t faults = 0;
    for (int which = 0; which < 2; ++which)
      store_half(block + kUnitsAt + 2 * which, fits.units[which][first], faults);
    for (int run = 0; run < kRuns; ++run)
      block[run] = uint8_t(int32_t(fits.numbers[kScale][first + run]) |
                           int32_t(fits.numbers[kShift][first + run]) << 4);
    FASTCONV_KEEP_LOOP
    for (int run = 0; run < kRuns; ++run) {
      TwoBitK::find_codes(codes, weights, run, stored_number(block, kScale, run),
                          stored_number(block, kShift, run), fits.factor[first + run],
                          fits.origin[first + run]);
    }
    Packed::pack(block + kCodesAt, codes);
    return faults;
  }

  static FASTCONV_INLINE float weight(const uint8_t* block, int run, int j) {
    const float code = float(Packed::get(block + kCodesAt, run * kRun, j));
    return stored_number(block, kScale, run) * code - stored_number(block, kShift, run);
  }
};

// 8 runs of 32. A block holds the two fp16 units, 12 bytes of 6-bit scales and shifts, any fifth bits, and
// nibbles.
template <int Bits, bool Weighted>
struct NibbleK : Shifted<Bits, 16 + 32 * Bits, 32, 63, Weighted> {
  static constexpr int kRun = 32, kRuns = 8;
  static constexpr int kScalesAt = 4, kFifthBitsAt = 16, kNibblesAt = Bits == 5 ? 48 : 16;
  static constexpr Spread kSpread{256, 2};
  using LowBits = BitFields<256, 4, 32>;
  using FifthBits = BitFields<256, 1, 32>;

  template <class F>
  static FASTCONV_INLINE Fit<F> fit(const F* weights) {
    F squares = 0.0f, importance[kRun];
    FASTCONV_UNROLL_RUN
    for (int i = 0; i < kRun; ++i) squares += weights[i] * weights[i];
    const F typical = square_root(squares / float(kRun));
    FASTCONV_UNROLL_RUN
    for (int i = 0; i < kRun; ++i) importance[i] = typical + absolute(weights[i]);
    return fit_shifted<kRun>(weights, importance,
                             Bits == 5 ? Trials{31, -0.5f, 0.1f, 16} : Trials{15, -1, 0.1f, 21});
  }

  template <class F>
  static FASTCONV_INLINE Fit<F> fit(const F* weights, const F* importance) {
    return fit_shifted<kRun>(weights, importance, weighted_trials(NibbleK::kTop));
  }

  // The scales are in bytes 0 to 3 and the shifts in 4 to 7. Those of the last four runs have their top two
  // bits above them, and the rest in bytes 8 to 11.
  static FASTCONV_INLINE void put_six_bits(uint8_t* bytes, int which, int run, uint8_t number) {
    if (run < 4) {
      bytes[4 * which + run] |= number;
    } else {
      bytes[4 * which + run - 4] |= uint8_t(number >> 4 << 6);
      bytes[4 + run] |= uint8_t((number & 15) << 4 * which);
    }
  }

  // The run's scale if `which` is 0, and its shift if 1.
  static FASTCONV_INLINE float stored_number(const uint8_t* block, int which, int run) {
    const uint8_t* bytes = block + kScalesAt;
    const int first = bytes[4 * which + run % 4];
    const int number = run < 4 ? first & 63 : (bytes[4 + run] >> 4 * which & 15) | first >> 6 << 4;
    return load_half(block + 2 * which) * float(number);
  }

  template <class Weights, class Fits, class Code>
  static FASTCONV_INLINE uint32_t encode(Weights weights, const Fits& fits, int first, Code* __restrict codes,
                                         uint8_t* __restrict block) {
    // A negative scale has wrapped. In this one case, llama.cpp lets it spill into other runs' bits.
    constexpr int32_t most = Weighted && Bits == 4 ? 255 : 63;
    uint32_t faults = 0;
    for (int i = kScalesAt; i < kFifthBitsAt; ++i) block[i] = 0;
    for (int which = 0; which < 2; ++which) {
      store_half(block + 2 * which, fits.units[which][first], faults);
      for (int run = 0; run < kRuns; ++run)
        put_six_bits(block + kScalesAt, which, run,
                     uint8_t(at_most(int32_t(fits.numbers[which][first + run]), most)));
    }
    FASTCONV_KEEP_LOOP
    for (int run = 0; run < kRuns; ++run) {
      NibbleK::find_codes(codes, weights, run, stored_number(block, kScale, run),
                          stored_number(block, kShift, run), fits.factor[first + run],
                          fits.origin[first + run]);
    }
    LowBits::pack(block + kNibblesAt, codes);
    if constexpr (Bits == 5) FifthBits::pack(block + kFifthBitsAt, codes, 4);
    return faults;
  }

  static FASTCONV_INLINE float weight(const uint8_t* block, int run, int j) {
    int32_t code = LowBits::get(block + kNibblesAt, run * kRun, j);
    if constexpr (Bits == 5) code |= FifthBits::get(block + kFifthBitsAt, run * kRun, j) << 4;
    return stored_number(block, kScale, run) * float(code) - stored_number(block, kShift, run);
  }
};

struct Q2_K : TwoBitK<false> {
  static constexpr char kName[] = "q2_k";
};

struct WeightedQ2_K : TwoBitK<true> {
  static constexpr char kName[] = "q2_k-weighted";
};

struct Q4_K : NibbleK<4, false> {
  static constexpr char kName[] = "q4_k";
};

struct WeightedQ4_K : NibbleK<4, true> {
  static constexpr char kName[] = "q4_k-weighted";
};

struct Q5_K : NibbleK<5, false> {
  static constexpr char kName[] = "q5_k";
};

struct WeightedQ5_K : NibbleK<5, true> {
  static constexpr char kName[] = "q5_k-weighted";
};

}  // namespace fastconv::ggml
