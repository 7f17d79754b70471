// Shortcuts for the usual codes, which go from memory to memory in one loop. Part of transforms.h.
//
// They need AVX2, a 16-bit result, and blocks of whole sixteens that are only multiplied. Each returns false
// if it meets a weight that is too large or NaN. The general dequantizer then starts again, and finds any
// fault.
#pragma once

#include "cpu/dequantize.h"

namespace fastconv::cpu {
namespace {

#ifdef __AVX2__
// A block of 4-bit codes has only 16 different weights. These are their low and high bytes, once rounded.
struct BlockTable {
  __m128i low, high;
};

template <class To>
FASTCONV_INLINE BlockTable block_table(__m256 first, __m256 second, float zero, float scale, Lanes& largest) {
  const __m256i planes =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
  const __m256i weights = round_sixteen<To>((first - zero) * scale, (second - zero) * scale, largest);
  const __m256i bytes = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(weights, planes), 0xD8);
  return {_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1)};
}

// Interleaving bytes works within each half of a vector. After this, it gives the first 16 and the last 16.
FASTCONV_INLINE __m256i ready_to_interleave(__m256i bytes) { return _mm256_permute4x64_epi64(bytes, 0xD8); }

FASTCONV_INLINE __m256i look_up(__m128i table, __m256i index) {
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), index);
}

// The 32 codes of 16 bytes, each in a byte of its own.
FASTCONV_INLINE __m256i spread_nibbles(const char* codes, bool high_first) {
  const __m256i pairs = _mm256_cvtepu8_epi16(load<__m128i>(codes));
  const __m256i apart = high_first ? _mm256_srli_epi16(pairs, 4) | _mm256_slli_epi16(pairs, 8)
                                   : pairs | _mm256_slli_epi16(pairs, 4);
  return apart & _mm256_set1_epi8(15);
}

// Scales that are stored in 8 bits have few values, which differ in their leading bits. So their tables are
// remembered by those bits.
struct KnownTables {
  static constexpr uint32_t kCount = 256, kDroppedBits = 19;
  uint32_t scales[kCount];
  BlockTable tables[kCount];

  // Each entry starts with a scale that belongs to another.
  FASTCONV_INLINE KnownTables() {
    for (uint32_t entry = 0; entry < kCount; ++entry) scales[entry] = (entry + 1) << kDroppedBits;
  }

  template <class Make>
  FASTCONV_INLINE BlockTable find(float scale, Make make) {
    const uint32_t entry = (as_bits(scale) >> kDroppedBits) % kCount;
    if (__builtin_expect(scales[entry] != as_bits(scale), false)) {
      scales[entry] = as_bits(scale);
      tables[entry] = make();
    }
    return tables[entry];
  }
};

// The codes look their weights up in their block's table. `FewScales` rules out zero points.
template <class To, bool FewScales>
bool look_up_blocks(const Dequantize& step, const float* values, bool high_first) {
  const __m256 first = load<__m256>(values), second = load<__m256>(values + 8);
  const int64_t size = step.block.columns, columns = step.columns;
  const float constant_zero = step.formula.zero;
  Lanes largest = {};
  KnownTables known;
  for (int64_t row = 0; row < step.rows; ++row) {
    const char* codes = reinterpret_cast<const char*>(step.codes) + row * columns / 2;
    char* dst = reinterpret_cast<char*>(step.dst) + 2 * row * columns;
    const auto [block, before] = scales_of_row(step, row);
    const float* scale = reinterpret_cast<const float*>(step.scales) + block;
    const float* zeros = step.zeros ? reinterpret_cast<const float*>(step.zeros) + block : nullptr;
    for (int64_t i = 0, end = size - before; i < columns; end += size, ++scale) {
      const float zero = !FewScales && zeros ? *zeros++ : constant_zero;
      const auto make = [&] { return block_table<To>(first, second, zero, *scale, largest); };
      const auto [low, high] = FewScales ? known.find(*scale, make) : make();
      const int64_t stop = smaller(end, columns);
      for (; !FewScales && i + 32 <= stop; i += 32) {
        const __m256i index = ready_to_interleave(spread_nibbles(codes + i / 2, high_first));
        const __m256i a = look_up(low, index), b = look_up(high, index);
        store(dst + 2 * i, _mm256_unpacklo_epi8(a, b));
        store(dst + 2 * i + 32, _mm256_unpackhi_epi8(a, b));
      }
      for (; i < stop; i += 16) {
        const __m128i pairs = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(codes + i / 2));
        const __m128i upper = _mm_srli_epi16(pairs, 4);
        const __m128i index =
            (high_first ? _mm_unpacklo_epi8(upper, pairs) : _mm_unpacklo_epi8(pairs, upper)) &
            _mm_set1_epi8(15);
        const __m128i a = _mm_shuffle_epi8(low, index), b = _mm_shuffle_epi8(high, index);
        store(dst + 2 * i, _mm_unpacklo_epi8(a, b));
        store(dst + 2 * i + 16, _mm_unpackhi_epi8(a, b));
      }
    }
  }
  return all_fit<To>(largest);
}

// Without zero points.
template <class To>
bool scale_e4m3_blocks(const Dequantize& step) {
  const int64_t size = step.block.columns, columns = step.columns;
  Lanes largest = {};
  for (int64_t row = 0; row < step.rows; ++row) {
    const char* codes = reinterpret_cast<const char*>(step.codes) + row * columns;
    char* dst = reinterpret_cast<char*>(step.dst) + 2 * row * columns;
    const auto [block, before] = scales_of_row(step, row);
    const float* scale = reinterpret_cast<const float*>(step.scales) + block;
    for (int64_t i = 0, end = size - before; i < columns; end += size, ++scale) {
      const float factor = *scale * 256;  // Exact, unless it is infinite.
      for (const int64_t stop = smaller(end, columns); i < stop; i += 16) {
        const auto [first, second] = e4m3_over_256(codes + i);
        store(dst + 2 * i, round_sixteen<To>(first * factor, second * factor, largest));
      }
    }
  }
  return all_fit<To>(largest);
}

// To bf16, in whole 32s. Doubling changes no rounding, so a table of the first 16 codes serves all: the rest
// add to their exponent. That holds while every weight is a normal number, which the scale alone decides.
bool look_up_e4m3_blocks(const Dequantize& step) {
  const __m256 first = __m256{0, 1, 2, 3, 4, 5, 6, 7} * 0x1p-9f, second = first + 0x1p-6f;
  const int64_t size = step.block.columns, columns = step.columns;
  const __m256i sign = _mm256_set1_epi8(-0x80), none = {};
  __m256i largest_code = {};
  Lanes unused = {};
  for (int64_t row = 0; row < step.rows; ++row) {
    const char* codes = reinterpret_cast<const char*>(step.codes) + row * columns;
    char* dst = reinterpret_cast<char*>(step.dst) + 2 * row * columns;
    const auto [block, before] = scales_of_row(step, row);
    const float* scale = reinterpret_cast<const float*>(step.scales) + block;
    for (int64_t i = 0, end = size - before; i < columns; end += size, ++scale) {
      if (!(*scale > 0x1p-100f && *scale < 0x1p100f)) return false;
      const auto [low, high] = block_table<BF16>(first, second, 0, *scale, unused);
      for (const int64_t stop = smaller(end, columns); i < stop; i += 32) {
        const __m256i code = ready_to_interleave(load<__m256i>(codes + i)), positive = code & ~sign;
        const __m256i index = _mm256_min_epu8(positive, (code & _mm256_set1_epi8(7)) | _mm256_set1_epi8(8));
        const __m256i rest =
            _mm256_sub_epi8(positive, index);  // 8 for each doubling, which adds 128 to a bf16.
        const __m256i a = look_up(low, index), b = look_up(high, index) | (code & sign);
        store(dst + 2 * i, _mm256_add_epi16(_mm256_unpacklo_epi8(a, b),
                                            _mm256_slli_epi16(_mm256_unpacklo_epi8(rest, none), 4)));
        store(dst + 2 * i + 32, _mm256_add_epi16(_mm256_unpackhi_epi8(a, b),
                                                 _mm256_slli_epi16(_mm256_unpackhi_epi8(rest, none), 4)));
        largest_code = _mm256_max_epu8(positive, largest_code);
      }
    }
  }
  return _mm256_movemask_epi8(_mm256_cmpeq_epi8(largest_code, ~sign)) == 0;  // That code is NaN.
}

template <class C, class To>
bool take_shortcut(const Dequantize& step) {
  if constexpr (std::is_same_v<C, E4m3>) {
    if (step.zeros || as_bits(step.formula.zero) != 0) return false;
    const bool in_32s = (step.columns | step.block.columns | step.before.columns | step.run_on) % 32 == 0;
    return (std::is_same_v<To, BF16> && in_32s && look_up_e4m3_blocks(step)) || scale_e4m3_blocks<To>(step);
  } else if constexpr (C::kBits == 4 && C::kCell.bytes == 1) {
    float values[16];
    for (uint32_t code = 0; code < 16; ++code)
      values[code] = C::value(code, reinterpret_cast<const float*>(step.table));
    const bool few_scales = (std::is_same_v<C, E2m1> || std::is_same_v<C, E2m1OneZero>) && !step.zeros;
    const auto look_up_all = few_scales ? look_up_blocks<To, true> : look_up_blocks<To, false>;
    return look_up_all(step, values, C::place(0) == 1);
  } else {
    return false;
  }
}
#endif

template <class C>
uint32_t dequantize(InFields, const Dequantize& step) {
#ifdef __AVX2__
  const bool in_sixteens = (step.columns | step.block.columns | step.before.columns | step.run_on) % 16 == 0;
  if (step.scales && only_multiplies(step.formula) && in_sixteens) {
    if (step.to == Element::bf16 && take_shortcut<C, BF16>(step)) return 0;
    if (step.to == Element::f16 && take_shortcut<C, F16>(step)) return 0;
  }
#endif
  return dequantize_runs(step, decode_run<C>);
}

}  // namespace
}  // namespace fastconv::cpu
