// llama.cpp's K types: blocks of 256 weights, whose runs' scales are found by a search and are themselves
// quantized. See ggml.h.
#pragma once

#include "schemes/ggml.h"

namespace fastconv::ggml {

// Q4_K and Q5_K: 8 runs of 32, each with a 6-bit scale and a 6-bit offset.
//
// A block holds the fp16 units of those two, 12 bytes of them, any fifth bits, and nibbles.
template <int Bits>
struct ScaledAndShifted : PackedBlocks<256, 16 + 32 * Bits> {
  static constexpr int kRun = 32, kStretch = 32, kRuns = 8, kTop = (1 << Bits) - 1;
  static constexpr int kScalesAt = 4, kFifthBitsAt = 16, kNibblesAt = Bits == 5 ? 48 : 16;
  // The trials stretch a run's range over kTop + kFirstTrial codes, and then over 0.1 more each time.
  static constexpr int kTrials = Bits == 5 ? 16 : 21;
  static constexpr float kFirstTrial = Bits == 5 ? -0.5f : -1.0f;

  // How much each weight's error counts.
  template <class F>
  static FASTCONV_INLINE void find_importance(const F* weights, F* importance) {
    F squares{};
    FASTCONV_UNROLL_RUN
    for (int i = 0; i < kRun; ++i) squares += weights[i] * weights[i];
    const F typical = square_root(squares / float(kRun));
    FASTCONV_UNROLL_RUN
    for (int i = 0; i < kRun; ++i) importance[i] = typical + absolute(weights[i]);
  }

  template <class F>
  static FASTCONV_INLINE F error_of(const F* weights, const F* importance, const F* codes, F scale,
                                    F offset) {
    F error{};
    FASTCONV_UNROLL_RUN
    for (int i = 0; i < kRun; ++i) {
      const F difference = scale * codes[i] + offset - weights[i];
      error += importance[i] * (difference * difference);
    }
    return error;
  }

  // Each trial rounds the weights to codes, and fits a scale and an offset to those by least squares.
  template <class F>
  static FASTCONV_INLINE Fit<F> fit(const F* weights) {
    F importance[kRun], codes[kRun], low, high, total{}, sum_w{};
    find_importance(weights, importance);
    find_range<kRun>(weights, low, high);
    low = low > 0.0f ? F{} : low;

    const F first_factor = float(kTop) / (high - low);
    Fit<F> best{1.0f / first_factor, low, first_factor, low};
    FASTCONV_UNROLL_RUN
    for (int i = 0; i < kRun; ++i) {
      total += importance[i];
      sum_w += importance[i] * weights[i];
      codes[i] = rounded_within<0, kTop>(first_factor * (weights[i] - low));
    }
    F least_error = error_of(weights, importance, codes, best.scale, low);

    for (int trial = 0; trial < kTrials; ++trial) {
      const F origin = best.offset;
      const F factor = (kFirstTrial + 0.1f * float(trial) + float(kTop)) / (high - origin);
      FASTCONV_UNROLL_RUN
      for (int i = 0; i < kRun; ++i) codes[i] = rounded_within<0, kTop>(factor * (weights[i] - origin));
      F sum_q{}, sum_qq{}, sum_qw{};
      FASTCONV_UNROLL_RUN
      for (int i = 0; i < kRun; ++i) {
        const F weighted = importance[i] * codes[i];
        sum_q += weighted;
        sum_qq += weighted * codes[i];
        sum_qw += weighted * weights[i];
      }
      const F determinant = total * sum_qq - sum_q * sum_q;
      const F free_scale = (total * sum_qw - sum_w * sum_q) / determinant;
      const F free_offset = (sum_qq * sum_w - sum_q * sum_qw) / determinant;
      // A positive offset cannot be stored.
      const F scale = free_offset > 0.0f ? sum_qw / sum_qq : free_scale;
      const F offset = free_offset > 0.0f ? F{} : free_offset;
      const F error = error_of(weights, importance, codes, scale, offset);
      const auto better = (determinant > 0.0f) & (error < least_error);
      least_error = better ? error : least_error;
      best = {better ? scale : best.scale, better ? offset : origin, better ? factor : best.factor,
              better ? origin : best.origin};
    }
    const auto flat = high == low;
    return {flat ? F{} : best.scale, flat ? low : best.offset, flat ? F{} : best.factor, best.origin};
  }

  // The scales are in bytes 0 to 3 and the offsets in 4 to 7. Those of the last four runs have their top two
  // bits above them, and the rest in bytes 8 to 11.
  static FASTCONV_INLINE void put_six_bits(uint8_t* bytes, int which, int run, uint8_t number) {
    if (run < 4) {
      bytes[4 * which + run] |= number;
    } else {
      bytes[4 * which + run - 4] |= uint8_t(number >> 4 << 6);
      bytes[4 + run] |= uint8_t((number & 15) << 4 * which);
    }
  }

  // The run's scale if `which` is 0, and its offset, negated, if 1.
  static FASTCONV_INLINE float stored_number(const uint8_t* block, int which, int run) {
    const uint8_t* bytes = block + kScalesAt;
    const int first = bytes[4 * which + run % 4];
    const int number = run < 4 ? first & 63 : (bytes[4 + run] >> 4 * which & 15) | first >> 6 << 4;
    return load_half(block + 2 * which) * float(number);
  }

  static FASTCONV_INLINE void store_numbers(uint8_t* block, int which, const float* numbers, float sign,
                                            uint32_t& faults) {
    float largest = 0;
    for (int run = 0; run < kRuns; ++run) largest = at_least(sign * numbers[run], largest);
    store_half(block + 2 * which, largest / 63, faults);
    const float factor = largest > 0 ? 63 / largest : 0;
    for (int run = 0; run < kRuns; ++run) {
      const uint8_t number = uint8_t(nearest(factor * (sign * numbers[run])));
      put_six_bits(block + kScalesAt, which, run, at_most(number, uint8_t(63)));
    }
  }

  template <class Weights, class Fits>
  static FASTCONV_INLINE uint32_t encode(Weights weights, const Fits& fits, int first,
                                         uint8_t* __restrict codes, uint8_t* __restrict block) {
    uint32_t faults = 0;
    for (int i = 0; i < kNibblesAt; ++i) block[i] = 0;
    store_numbers(block, 0, fits.scale + first, 1, faults);
    store_numbers(block, 1, fits.offset + first, -1, faults);
    for (int run = 0; run < kRuns; ++run) {
      const float scale = stored_number(block, 0, run), shift = stored_number(block, 1, run);
      const float factor = fits.factor[first + run], origin = fits.origin[first + run];
      for (int j = 0; j < kRun; ++j) {
        const float weight = weights[run * kRun + j];
        const float exact = scale != 0 ? (weight + shift) / scale : factor * (weight - origin);
        codes[run * kRun + j] = uint8_t(nearest_within(exact, 0, kTop));
      }
    }
    for (int run = 0; run < kRuns; run += 2)
      pack_nibbles<kRun>(block + kNibblesAt + run / 2 * kRun, codes + run * kRun);
    for (int run = 0; Bits == 5 && run < kRuns; ++run) {
      for (int j = 0; j < kRun; ++j) block[kFifthBitsAt + j] |= uint8_t(codes[run * kRun + j] >> 4 << run);
    }
    return faults;
  }

  static FASTCONV_INLINE float weight(const uint8_t* block, int run, int j) {
    int32_t code = block[kNibblesAt + run / 2 * kRun + j] >> run % 2 * 4 & 15;
    if constexpr (Bits == 5) code |= (block[kFifthBitsAt + j] >> run & 1) << 4;
    return stored_number(block, 0, run) * float(code) - stored_number(block, 1, run);
  }
};

struct Q4_K : ScaledAndShifted<4> {
  static constexpr char kName[] = "q4_k";
};

struct Q5_K : ScaledAndShifted<5> {
  static constexpr char kName[] = "q5_k";
};

// 16 runs of 16, each with a signed 8-bit scale. Codes have 6 bits, and count from 32.
//
// A block holds nibbles, the codes' top two bits, the scales, and their fp16 unit. Each half of the block is
// packed by itself.
struct Q6_K : PackedBlocks<256, 210> {
  static constexpr char kName[] = "q6_k";
  static constexpr int kRun = 16, kStretch = 16, kRuns = 16;
  static constexpr int kTopBitsAt = 128, kScalesAt = 192, kUnitAt = 208;
  static constexpr float kNegligible = 1e-15f;

  // Each trial maps the extreme weight near the code -32, and fits a scale to the codes by least squares.
  // A weight's error counts with its square.
  template <class F>
  static FASTCONV_INLINE Fit<F> fit(const F* weights) {
    F squares[kRun], cubes[kRun];
    FASTCONV_UNROLL_RUN
    for (int i = 0; i < kRun; ++i) {
      squares[i] = weights[i] * weights[i];
      cubes[i] = squares[i] * weights[i];
    }
    const F peak = extreme<kRun>(weights);
    F best_scale{}, best_factor{}, best_gain{};
    for (int trial = 0; trial < 19; ++trial) {
      const int step = trial == 0 ? 0 : trial <= 9 ? trial - 10 : trial - 9;  // 0, -9 to -1, 1 to 9.
      const F factor = -(32 + 0.1f * float(step)) / peak;
      F sum_qw{}, sum_qq{};
      FASTCONV_UNROLL_RUN
      for (int i = 0; i < kRun; ++i) {
        const F code = rounded_within<-32, 31>(factor * weights[i]);
        sum_qw += cubes[i] * code;
        sum_qq += squares[i] * code * code;
      }
      const F scale = sum_qq != 0.0f ? sum_qw / sum_qq : F{};
      const auto better =
          (trial == 0 ? F{} == F{} : (sum_qq > 0.0f) && (sum_qw * sum_qw > best_gain * sum_qq));
      best_scale = better ? scale : best_scale;
      best_factor = better ? factor : best_factor;
      best_gain = better ? scale * sum_qw : best_gain;
    }
    const auto empty = absolute(peak) < kNegligible;
    return {empty ? F{} : best_scale, F{}, empty ? F{} : best_factor, F{}};
  }

  static FASTCONV_INLINE float stored_scale(const uint8_t* block, int run) {
    return load_half(block + kUnitAt) * float(int8_t(block[kScalesAt + run]));
  }

  static FASTCONV_INLINE void pack_half(uint8_t* __restrict block, int half,
                                        const uint8_t* __restrict codes) {
    pack_nibbles<64>(block + 64 * half, codes);
    for (int j = 0; j < 32; ++j) {
      block[kTopBitsAt + 32 * half + j] = uint8_t(codes[j] >> 4 | codes[j + 32] >> 4 << 2 |
                                                  codes[j + 64] >> 4 << 4 | codes[j + 96] >> 4 << 6);
    }
  }

  template <class Weights, class Fits>
  static FASTCONV_INLINE uint32_t encode(Weights weights, const Fits& fits, int first,
                                         uint8_t* __restrict codes, uint8_t* __restrict block) {
    const float peak = extreme<kRuns>(fits.scale + first);
    if (absolute(peak) < kNegligible) {
      for (int i = 0; i < kUnitAt + 2; ++i) block[i] = 0;
      return 0;
    }
    uint32_t faults = 0;
    const float per_unit = -128 / peak;
    store_half(block + kUnitAt, 1 / per_unit, faults);
    for (int run = 0; run < kRuns; ++run) {
      block[kScalesAt + run] = uint8_t(at_most(nearest(per_unit * fits.scale[first + run]), 127));
      const float scale = stored_scale(block, run), factor = fits.factor[first + run];
      const int32_t middle = factor == 0 ? 0 : 32;  // An empty run's codes are stored as zeros.
      for (int j = 0; j < kRun; ++j) {
        const float weight = weights[run * kRun + j];
        const float exact = scale != 0 ? weight / scale : factor * weight;
        codes[run * kRun + j] = uint8_t(nearest_within(exact, -32, 31) + middle);
      }
    }
    for (int half = 0; half < 2; ++half) pack_half(block, half, codes + 128 * half);
    return faults;
  }

  static FASTCONV_INLINE float weight(const uint8_t* block, int run, int j) {
    const int half = run / 8, within = run % 8;
    const int32_t nibble = block[64 * half + within % 4 * kRun + j] >> within / 4 * 4 & 15;
    const int32_t top = block[kTopBitsAt + 32 * half + within % 2 * kRun + j] >> within / 2 * 2 & 3;
    return stored_scale(block, run) * float((nibble | top << 4) - 32);
  }
};

}  // namespace fastconv::ggml
