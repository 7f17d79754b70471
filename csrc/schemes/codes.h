// The ways in which quantized values are stored. Each is a struct, listed in all.h:
//
//   kName        What Python calls it.
//   (its base)   How many weights, down or across, share a byte or a word.
//   place        Which field of that, counted from the lowest, belongs to a weight.
//   value        What a field means.
//
// On a GPU, a small float is moved to the top of an fp32 and then multiplied by the difference of the biases.
// A CPU would be slow at the subnormal numbers on the way.
#pragma once

#include "schemes/scheme.h"

namespace fastconv {

struct InFields {};  // The kind of these codes, as opposed to InBlocks.

// Unsigned integers, the first in the lowest bits.
template <int Bits, int Rows, int Columns>
struct Fields {
  using Kind = InFields;
  static constexpr int kBits = Bits, kTableSize = 0;
  static constexpr Cell kCell{Rows, Columns, Bits * Rows * Columns / 8};
  static constexpr uint32_t kAdded = 0;  // To a whole cell, before it is taken apart.
  static FASTCONV_INLINE constexpr int place(int index) { return index; }
  static FASTCONV_INLINE float value(uint32_t field, const float*) { return float(int32_t(field)); }
};

using Bytes = Fields<8, 1, 1>;
using Nibbles = Fields<4, 1, 2>;

struct Uint8 : Bytes {
  static constexpr char kName[] = "uint8";
};

struct Uint4 : Nibbles {
  static constexpr char kName[] = "uint4";
};

struct SignedBytes : Bytes {
  static constexpr char kName[] = "int8";
  static FASTCONV_INLINE float value(uint32_t field, const float*) {
    return float(int32_t(field << 24) >> 24);
  }
};

struct E4m3 : Bytes {
  static constexpr char kName[] = "e4m3";
  static FASTCONV_INLINE float value(uint32_t field, const float*) {
    const int32_t size = int32_t(field & 0x7F);
#ifdef FASTCONV_GPU
    const float finite = as_float(uint32_t(int32_t(field << 24) >> 4) & 0x87F00000) * 0x1p120f;
    return size == 0x7F ? as_float(0x7FC00000) : finite;
#else
    const uint32_t finite = select(size < 8, as_bits(float(size) * 0x1p-9f), uint32_t(size + 120 * 8) << 20);
    return as_float(select(size == 0x7F, 0x7FC00000, finite) | (field & 0x80) << 24);
#endif
  }
};

// A power of two. The least is subnormal, and the last is NaN.
struct E8m0 : Bytes {
  static constexpr char kName[] = "e8m0";
  static FASTCONV_INLINE float value(uint32_t field, const float*) {
    return as_float(field << 23 | select(field == 0 || field == 255, 0x400000, 0));
  }
};

struct E2m1 : Nibbles {
  static constexpr char kName[] = "e2m1";
  static FASTCONV_INLINE float value(uint32_t field, const float*) {
#ifdef FASTCONV_GPU
    return as_float(uint32_t(int32_t(field << 28) >> 6) & 0x81C00000) * 0x1p126f;
#else
    const uint32_t size = field & 7;
    return as_float(select(size < 2, size * 0x3F000000, (size + 252) << 22) | (field & 8) << 28);
#endif
  }
};

// As ModelOpt reads it.
struct E2m1OneZero : Nibbles {
  static constexpr char kName[] = "e2m1-one-zero";
  static FASTCONV_INLINE float value(uint32_t field, const float*) {
    return E2m1::value(field, nullptr) + 0.0f;  // Which turns -0 into 0.
  }
};

// bitsandbytes stores a table with each tensor, and puts the first weight in the high half.
struct Table4 : Nibbles {
  static constexpr char kName[] = "table4";
  static constexpr int kTableSize = 16;
  static FASTCONV_INLINE constexpr int place(int index) { return 1 - index; }
  static FASTCONV_INLINE float value(uint32_t field, const float* table) { return table[field]; }
};

struct Table8 : Bytes {
  static constexpr char kName[] = "table8";
  static constexpr int kTableSize = 256;
  static FASTCONV_INLINE float value(uint32_t field, const float* table) { return table[field]; }
};

// Words that hold the same column of several rows. `Across` is what the transposed words are.
struct Uint4Down : Fields<4, 8, 1> {
  using Across = Uint4;
  static constexpr char kName[] = "uint4-down";
};

struct Uint8Down : Fields<8, 4, 1> {
  using Across = Uint8;
  static constexpr char kName[] = "uint8-down";
};

// The zero points of GPTQ's first format, whose writer takes 1 off every field of a word at once.
struct Uint4LessOne : Fields<4, 1, 8> {
  static constexpr char kName[] = "uint4-less-one";
  static constexpr uint32_t kAdded = 0x11111111;
};

struct Uint8LessOne : Fields<8, 1, 4> {
  static constexpr char kName[] = "uint8-less-one";
  static constexpr uint32_t kAdded = 0x01010101;
};

// AWQ's words hold the even columns, and then the odd ones.
struct Uint4EvenFirst : Fields<4, 1, 8> {
  static constexpr char kName[] = "uint4-even-first";
  static FASTCONV_INLINE constexpr int place(int index) { return index / 2 + index % 2 * 4; }
};

// The value of one weight of a step.
template <class C>
FASTCONV_INLINE float value_at(const Dequantize& step, int64_t row, int64_t column) {
  constexpr int kRows = C::kCell.rows, kColumns = C::kCell.columns;
  using Word = std::conditional_t<C::kCell.bytes == 1, uint8_t, uint32_t>;
  const Word* cells = reinterpret_cast<const Word*>(step.codes);
  const uint32_t cell = cells[row / kRows * (step.columns / kColumns) + column / kColumns] + C::kAdded;
  const int place = C::place(int(row % kRows + column % kColumns));
  return C::value(cell >> place * C::kBits & ((1 << C::kBits) - 1),
                  reinterpret_cast<const float*>(step.table));
}

}  // namespace fastconv
