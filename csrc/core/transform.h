// The steps that compute rather than move: quantizing, dequantizing and merging a low-rank adapter.
//
// Operands are dense and row-major, and are given by address. Each scheme's arithmetic is in schemes/.
#pragma once

#include <type_traits>

#include "core/number.h"

namespace fastconv {

FASTCONV_INLINE float as_float(uint32_t bits) { return bit_cast<float>(bits); }
FASTCONV_INLINE uint32_t as_bits(float value) { return bit_cast<uint32_t>(value); }

template <class T>
FASTCONV_INLINE T at_most(T value, T limit) {
  return value < limit ? value : limit;
}
template <class T>
FASTCONV_INLINE T at_least(T value, T limit) {
  return value > limit ? value : limit;
}

// Rounds a result to format W, and notes if that makes a finite value infinite.
template <class W>
FASTCONV_INLINE typename W::Bits narrowed(float value, uint32_t& faults) {
  return Cast<F32, W>::apply(as_bits(value), faults);
}

FASTCONV_INLINE int64_t divided_up(int64_t count, int64_t by) { return (count + by - 1) / by; }

struct Extent {
  int64_t rows, columns;
};

// The fewest weights whose codes fill whole bytes.
struct Cell {
  int rows, columns, bytes;
};

// As the size of a scale: it has the format of the weights.
constexpr int kLikeWeights = -1;

// What the engine knows of a way to quantize, and of a way to store values. Both are found by name.
struct Scheme {
  int index;    // In schemes/all.h.
  Extent unit;  // The weights that share a scale. No columns: a whole row.
  Cell cell;
  int scale_bytes;
  bool weighted;  // Whether it must be told how important each column is.
};

struct Code {
  int index;  // In schemes/all.h.
  Cell cell;
  int table_size;  // Of the table that the checkpoint brings, if any.
};

// Unless units have several rows or the scheme is weighted, each is a row here: the caller reshapes the
// weights to suit.
struct Quantize {
  Scheme scheme;
  Element element;
  int64_t src, values, scales;
  int64_t rows, columns;
  int64_t keep_begin, keep_end;  // The columns whose values are stored. All count towards the scale.
  float number;                  // What the scheme must know of the whole tensor, such as a global scale.
  int64_t importance;            // For a weighted scheme: an fp32 sum for each column, of `number` terms.
};

FASTCONV_INLINE int64_t value_bytes(const Quantize& step, int64_t rows) {
  return rows * (step.keep_end - step.keep_begin) / step.scheme.cell.columns * step.scheme.cell.bytes;
}

FASTCONV_INLINE int64_t scale_bytes(const Quantize& step, int64_t rows) {
  const Extent unit = step.scheme.unit;
  const int64_t across = unit.columns ? divided_up(step.columns, unit.columns) : 1;
  const int each = step.scheme.scale_bytes == kLikeWeights ? width_of(step.element) : step.scheme.scale_bytes;
  return divided_up(rows, unit.rows) * across * each;
}

// `first` must begin a unit.
FASTCONV_INLINE Quantize rows_of(Quantize step, int64_t first, int64_t count) {
  step.src += first * step.columns * width_of(step.element);
  step.values += value_bytes(step, first);
  step.scales += scale_bytes(step, first);
  step.rows = count;
  return step;
}

// How a decoded value becomes a weight. The defaults change nothing, not even the sign of a zero.
struct Formula {
  float zero = 0;  // Unless each block has its own.
  bool divides = false;
  float factor = 1, offset = -0.0f;

  // For floats, and for vectors of them.
  template <class T>
  FASTCONV_INLINE T weight(T value, T block_zero, T scale) const {
    const T centred = value - block_zero;
    return (divides ? centred / scale : centred * scale) * factor + offset;
  }
};

// dst = round(formula(decode(code))), for whole cells.
struct Dequantize {
  Code code;
  Element to;
  int64_t codes, dst;
  int64_t scales, zeros, table;  // fp32, or 0 if there are none. Zeros are laid out like the scales.
  int64_t groups;                // int32, or 0. For each row, its row of scales.
  int64_t rows, columns;
  Extent block;    // The weights that share a scale.
  Extent before;   // How far into their block the first row and column lie.
  Extent grid;     // The shape of the scales.
  int64_t run_on;  // If blocks run on from one row into the next: the length of a whole row. Otherwise 0.
  Formula formula;
};

// Where the scales of a row begin, and how far into its block the row's first weight lies.
struct RowScales {
  int64_t first, before;
};

FASTCONV_INLINE RowScales scales_of_row(const Dequantize& step, int64_t row) {
  if (step.run_on) {
    const int64_t start = step.before.columns + row * step.run_on;
    return {start / step.block.columns, start % step.block.columns};
  }
  int64_t grid_row = (step.before.rows + row) / step.block.rows;
  if (step.groups) {  // They come from a file, which may have changed since they were checked.
    const int64_t named = reinterpret_cast<const uint32_t*>(step.groups)[row];
    grid_row = at_most(named, step.grid.rows - 1);
  }
  return {grid_row * step.grid.columns, step.before.columns};
}

// Merging: dst = round(base + (b @ a) * scale). The product is a chain of fused multiply-adds over the rank,
// in ascending order, so it does not depend on how the matrix is tiled.
struct Merge {
  // DoRA needs the other two: the square of that sum, and base * (b @ a) element by element.
  enum Operation { add, square, multiply };

  Element from, to;
  int64_t base, b, a, dst;  // b is [rows, rank] and a is [rank, columns], both fp32.
  int64_t rows, columns, rank;
  float scale;
  Operation operation;
};

FASTCONV_INLINE float merged(float weight, float product, float scale, Merge::Operation operation) {
  const float sum = weight + product * scale;
  const uint32_t other = select(operation == Merge::square, as_bits(sum * sum), as_bits(weight * product));
  return as_float(select(operation == Merge::add, as_bits(sum), other));
}

}  // namespace fastconv
