// The CPU dequantizer. Part of transforms.h.
//
// A run of weights is decoded, scaled and rounded in three loops over a buffer that stays in the first cache.
// Only the first depends on the code, and only the last on the format of the result.
#pragma once

#include "cpu/simd.h"
#include "schemes/codes.h"

namespace fastconv::cpu {
namespace {

constexpr int64_t kDecodedRun = 1024;

// Rounds floats to an element, and returns the fault bits.
uint32_t narrow_run(char* __restrict dst, const float* __restrict weights, int64_t count, Element to) {
  return with_format(to, [&](auto format) {
    using To = decltype(format);
    uint32_t faults = 0;
    for (int64_t i = 0; i < count; ++i)
      store(dst + i * sizeof(typename To::Bits), narrowed<To>(weights[i], faults));
    return faults;
  });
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
  int64_t end = step.block.columns - start % step.block.columns;
  for (int64_t block = 0, i = 0; i < count; ++block, end += step.block.columns) {
    const float scale = scales[block], zero = zeros ? zeros[block] : formula.zero;
    const int64_t stop = smaller(end, count);
    for (; i + kFloats <= stop; i += kFloats)
      store(values + i, formula.weight(load<Vector<float>>(values + i), broadcast(zero), broadcast(scale)));
    for (; i < stop; ++i) values[i] = formula.weight(values[i], zero, scale);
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

// `column` must begin a cell.
template <class C>
void decode_run(const Dequantize& step, int64_t row, int64_t column, int64_t count,
                float* __restrict values) {
  constexpr Cell cell = C::kCell;
  const int64_t first_cell = (row / cell.rows * step.columns + column) / cell.columns;
  const char* cells = reinterpret_cast<const char*>(step.codes) + first_cell * cell.bytes;
  const float* table = reinterpret_cast<const float*>(step.table);
  if constexpr (cell.bytes == 1 && C::kBits == 8) {
    for (int64_t i = 0; i < count; ++i) values[i] = C::value(uint8_t(cells[i]), table);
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
      decode(step, row, column, count, values);
      if (step.scales) scale_run(step, scales, column, count, values);
      char* dst = reinterpret_cast<char*>(step.dst) + (row * step.columns + column) * width_of(step.to);
      faults |= narrow_run(dst, values, count, step.to);
    }
  }
  return faults;
}

template <class C>
uint32_t dequantize(InFields, const Dequantize& step) {
  return dequantize_runs(step, decode_run<C>);
}

}  // namespace
}  // namespace fastconv::cpu
