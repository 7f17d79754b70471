// The general CPU dequantizer. Part of transforms.h.
//
// A run of weights is decoded, scaled and rounded in three loops over a buffer that stays in the first cache.
// Only the first depends on the code, and only the last on the format of the result.
#pragma once

#include "cpu/simd.h"
#include "schemes/codes.h"

namespace fastconv::cpu {
namespace {

constexpr int64_t kDecodedRun = 1024;

#ifdef __AVX2__
typedef int32_t Lanes __attribute__((vector_size(32)));

// Rounds 16 floats that are not NaN to a 16-bit format, and adds their magnitudes to the running maxima.
template <class To>
FASTCONV_INLINE __m256i round_sixteen(__m256 a, __m256 b, Lanes& largest) {
  largest = at_least(at_least(Lanes(a) & 0x7FFFFFFF, Lanes(b) & 0x7FFFFFFF), largest);
  if constexpr (std::is_same_v<To, F16>) {
    return _mm256_setr_m128i(_mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT),
                             _mm256_cvtps_ph(b, _MM_FROUND_TO_NEAREST_INT));
  } else {
    // All low halves go into one vector, and all high halves into another.
    const __m256i apart =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const __m256i x = _mm256_shuffle_epi8(__m256i(a), apart), y = _mm256_shuffle_epi8(__m256i(b), apart);
    const __m256i low = _mm256_unpacklo_epi64(x, y), high = _mm256_unpackhi_epi64(x, y);
    // low + 0x7FFF + odd carries into the high half just if low | odd exceeds 0x8000.
    const __m256i rest = (low | (high & _mm256_set1_epi16(1))) ^ _mm256_set1_epi16(-0x8000);
    return _mm256_permute4x64_epi64(_mm256_sub_epi16(high, _mm256_cmpgt_epi16(rest, __m256i{})), 0xD8);
  }
}

template <class To>
FASTCONV_INLINE bool all_fit(Lanes largest) {
  return _mm256_movemask_epi8(__m256i(largest >= To::kOverflow)) == 0;
}
#endif

// Rounds whole vectors quickly, and returns how many. None, if any of them is too large or NaN.
template <class To>
FASTCONV_INLINE int64_t narrow_ordinary([[maybe_unused]] char* dst, [[maybe_unused]] const float* weights,
                                        [[maybe_unused]] int64_t count) {
#ifdef __AVX2__
  if constexpr (sizeof(typename To::Bits) == 2) {
    Lanes largest = {};
#pragma GCC unroll 2
    for (int64_t i = 0; i + 16 <= count; i += 16)
      store(dst + 2 * i,
            round_sixteen<To>(load<__m256>(weights + i), load<__m256>(weights + i + 8), largest));
    if (all_fit<To>(largest)) return count / 16 * 16;
  }
#endif
  return 0;
}

// Rounds floats to an element, and returns the fault bits.
uint32_t narrow_run(char* __restrict dst, const float* __restrict weights, int64_t count, Element to) {
  return with_format(to, [&](auto format) {
    using To = decltype(format);
    uint32_t faults = 0;
    for (int64_t i = narrow_ordinary<To>(dst, weights, count); i < count; ++i)
      store(dst + i * sizeof(typename To::Bits), narrowed<To>(weights[i], faults));
    return faults;
  });
}

FASTCONV_INLINE bool only_multiplies(const Formula& formula) {
  return !formula.divides && formula.factor == 1 && as_bits(formula.offset) == as_bits(-0.0f);
}

// Applies the step's formula to the values of a row from `column` on.
void scale_run(const Dequantize& step, RowScales row, int64_t column, int64_t count,
               float* __restrict values) {
  const Formula formula = step.formula;
  const int64_t start = row.before + column, first = row.first + start / step.block.columns;
  const float* scales = reinterpret_cast<const float*>(step.scales) + first;
  const float* zeros = step.zeros ? reinterpret_cast<const float*>(step.zeros) + first : nullptr;
  if (step.block.columns == 1) {
    for (int64_t i = 0; i < count; ++i)
      values[i] = formula.weight(values[i], zeros ? zeros[i] : formula.zero, scales[i]);
    return;
  }
  const int64_t size = step.block.columns;
  if (!zeros && only_multiplies(formula) &&
      (size | start | count) % 16 == 0) {  // The usual case, with the shortest loop.
    const Vector<float> zero = broadcast(formula.zero);
    for (int64_t i = 0, left = size - start % size; i < count; i += 16) {
      const Vector<float> scale = broadcast(*scales);
      for (int64_t j = i; j < i + 16; j += kFloats)
        store(values + j, (load<Vector<float>>(values + j) - zero) * scale);
      left -= 16;
      scales += left == 0;
      left = left == 0 ? size : left;
    }
    return;
  }
  for (int64_t block = 0, i = 0, end = size - start % size; i < count; ++block, end += size) {
    const float scale = scales[block], zero = zeros ? zeros[block] : formula.zero;
    for (const int64_t stop = smaller(end, count); i < stop; ++i)
      values[i] = formula.weight(values[i], zero, scale);
  }
}

// How far each lane shifts its word, so that eight lanes take the eight nibbles of one.
template <class C, size_t... I>
FASTCONV_INLINE Vector<uint32_t> nibble_shifts(std::index_sequence<I...>) {
  constexpr size_t cell = C::kCell.columns;
  return Vector<uint32_t>{uint32_t(4 * (I % 8 / cell * cell + C::place(I % cell)))...};
}

// Decodes whole vectors of 4-bit codes by looking them up among their 16 values. Returns how many.
template <class C>
FASTCONV_INLINE int64_t decode_nibbles(const Dequantize& step, const char* cells, int64_t row, int64_t count,
                                       float* __restrict values) {
  float table[16];
  for (uint32_t code = 0; code < 16; ++code)
    table[code] = C::value(code, reinterpret_cast<const float*>(step.table));
  constexpr auto lanes = std::make_index_sequence<kFloats>{};
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + kFloats <= count; i += kFloats) {
    Vector<uint32_t> fields;
    if constexpr (C::kCell.rows > 1) {
      fields = load<Vector<uint32_t>>(cells + 4 * i) >> 4 * C::place(int(row % C::kCell.rows));
    } else {
      fields = (spread_words(cells + i / 2, lanes) + C::kAdded) >> nibble_shifts<C>(lanes);
    }
    store(values + i, lookup16(table, fields));
  }
  return i;
}

#ifdef __AVX2__
struct Sixteen {
  __m256 first, second;
};

// With its exponent in the low 4 of fp16's 5 bits, a code is its value over 256.
FASTCONV_INLINE Sixteen e4m3_over_256(const char* codes) {
  typedef int16_t Halves __attribute__((vector_size(32)));
  const Halves code = Halves(_mm256_cvtepi8_epi16(load<__m128i>(codes)));
  const __m256i halves = __m256i((code << 7 & ~0x4000) | ((code & 0x7F) == 0x7F));
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
          _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
}
#endif

// Decodes whole vectors of E4M3 with the CPU's conversion from fp16, if it has one. Returns how many.
FASTCONV_INLINE int64_t decode_e4m3([[maybe_unused]] const char* codes, [[maybe_unused]] int64_t count,
                                    [[maybe_unused]] float* __restrict values) {
  int64_t i = 0;
#ifdef __AVX2__
  for (; i + 16 <= count; i += 16) {
    const auto [first, second] = e4m3_over_256(codes + i);
    store(values + i, first * 256);
    store(values + i + 8, second * 256);
  }
#endif
  return i;
}

// `column` must begin a cell.
template <class C>
void decode_run(const Dequantize& step, int64_t row, int64_t column, int64_t count,
                float* __restrict values) {
  constexpr Cell cell = C::kCell;
  const int64_t first_cell = (row / cell.rows * step.columns + column) / cell.columns;
  const char* cells = reinterpret_cast<const char*>(step.codes) + first_cell * cell.bytes;
  const float* table = reinterpret_cast<const float*>(step.table);
  if constexpr (cell.bytes == 1 && C::kBits == 8) {
    const int64_t done = std::is_same_v<C, E4m3> ? decode_e4m3(cells, count, values) : 0;
    for (int64_t i = done; i < count; ++i) values[i] = C::value(uint8_t(cells[i]), table);
  } else {
    int64_t i = 0;
    if constexpr (C::kBits == 4 && kFloats >= 8) i = decode_nibbles<C>(step, cells, row, count, values);
    for (; i < count; ++i) values[i] = value_at<C>(step, row, column + i);
  }
}

using Decoder = void(const Dequantize& step, int64_t row, int64_t column, int64_t count, float* values);

uint32_t dequantize_runs(const Dequantize& step, Decoder* decode) {
  alignas(kLineBytes) float values[kDecodedRun];
  uint32_t faults = 0;
  for (int64_t row = 0; row < step.rows; ++row) {
    const RowScales scales = scales_of_row(step, row);
    for (int64_t column = 0; column < step.columns; column += kDecodedRun) {
      const int64_t count = smaller(kDecodedRun, step.columns - column);
      char* dst = reinterpret_cast<char*>(step.dst) + (row * step.columns + column) * width_of(step.to);
      // Memory delivers the lines of the result while the arithmetic goes on.
      for (int64_t at = 0; at < count * width_of(step.to); at += kLineBytes) __builtin_prefetch(dst + at, 1);
      decode(step, row, column, count, values);
      if (step.scales) scale_run(step, scales, column, count, values);
      faults |= narrow_run(dst, values, count, step.to);
    }
  }
  return faults;
}

}  // namespace
}  // namespace fastconv::cpu
