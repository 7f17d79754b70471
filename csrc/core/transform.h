// The steps that compute rather than move: quantizing, dequantizing and merging a low-rank adapter.
//
// Their arithmetic is here, shared by both back ends. It is IEEE fp32 with one rounding per operation, and
// repeats that of compressed-tensors, transformers and bitsandbytes on a CPU, quirks included.
// Operands are dense and row-major, and are given by address.
#pragma once

#include <type_traits>

#include "core/codebooks.h"
#include "core/number.h"

#ifdef __CUDACC__
#define FASTCONV_UNROLL
#else
#define FASTCONV_UNROLL _Pragma("GCC unroll 8")
#endif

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

// Quantizing. A unit is a set of weights that share a scale.

// `nested` is the second step of double quantization: its weights are NF4's scales, less `offset`.
enum class Scheme : uint8_t { fp8, int8, int4, fp8_block, nf4, nested };

// Under every scheme but fp8_block a unit is a row, so the caller reshapes the weights to suit.
struct Quantize {
  Scheme scheme;
  Element element;
  int64_t src, values, scales;
  int64_t rows, columns;
  int64_t keep_begin, keep_end;  // The columns whose values are stored. All count towards the scale.
  float offset;
};

struct UnitShape {
  int64_t rows, columns;  // No columns: a whole row of the weight.
  int value_bits;
  bool wide_scale;  // fp32 instead of the weight's own format.
};

FASTCONV_INLINE constexpr UnitShape shape_of(Scheme scheme) {
  switch (scheme) {
    case Scheme::int4:
      return {1, 128, 4, false};
    case Scheme::fp8_block:
      return {128, 128, 8, true};
    case Scheme::nf4:
      return {1, 64, 4, true};
    case Scheme::nested:
      return {1, 256, 8, true};
    default:
      return {1, 0, 8, false};
  }
}

FASTCONV_INLINE int64_t value_bytes(const Quantize& step, int64_t rows) {
  return rows * (step.keep_end - step.keep_begin) * shape_of(step.scheme).value_bits / 8;
}

FASTCONV_INLINE int64_t scale_bytes(const Quantize& step, int64_t rows) {
  const int64_t units = step.scheme == Scheme::fp8_block ? rows / 128 * (step.columns / 128) : rows;
  return units * (shape_of(step.scheme).wide_scale ? 4 : width_of(step.element));
}

FASTCONV_INLINE Quantize rows_of(Quantize step, int64_t first, int64_t count) {
  step.src += first * step.columns * width_of(step.element);
  step.values += value_bytes(step, first);
  step.scales += scale_bytes(step, first);
  step.rows = count;
  return step;
}

// The E4M3 code of a magnitude, which is first limited to 448. Adding a power of two whose last place is the
// code's last place makes the adder do the rounding, subnormals included.
FASTCONV_INLINE uint32_t e4m3_of(int32_t size) {
  size = at_most(size, 0x43E00000);
  // Unsigned, because the sum wraps for a NaN, whose tile is then refused.
  const uint32_t exponent = at_least(size & kInfinityBits, 121 << 23), shifter = exponent + (20 << 23);
  return as_bits(as_float(size) + as_float(shifter)) - shifter + (exponent >> 20) - 121 * 8;
}

// What is stored for a unit, and what its weights are encoded with.
struct Scaling {
  float scale, factor;
};

template <class W>
FASTCONV_INLINE Scaling divided_scaling(float largest, float divisor) {
  const float rounded = as_float(W::round(as_bits(largest / divisor)));
  const float scale = rounded == 0 ? W::kEpsilon : rounded;
  return {scale, scale};
}

// The quotient is rounded to the weight's format first, as torch does by computing in it.
template <class W>
FASTCONV_INLINE uint32_t quotient(float weight, float scale) {
  // One 8-bit significand over another never has exactly 9 bits, so in bf16 there is no tie to break.
  // A subnormal quotient may tie, but it is encoded as zero either way.
  if constexpr (std::is_same_v<W, BF16>) return (as_bits(weight / scale) + 0x8000) & 0xFFFF0000;
  return W::round(as_bits(weight / scale));
}

template <class W>
FASTCONV_INLINE uint32_t integer_of(float weight, float scale, int32_t limit) {
  constexpr float kShifter = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  const int32_t nearest =
      int32_t(as_bits(as_float(quotient<W>(weight, scale)) + kShifter) - as_bits(kShifter));
  return uint32_t(at_most(at_least(nearest, -limit), limit - 1));
}

// Each coder turns a unit's largest magnitude into a Scaling, and a weight into a code.
template <Scheme S, class W>
struct Coder;

template <class W>
struct Coder<Scheme::fp8, W> {
  static FASTCONV_INLINE Scaling scaling(float largest) { return divided_scaling<W>(largest, 448); }
  static FASTCONV_INLINE uint32_t encode(float weight, float scale) {
    const uint32_t size = quotient<W>(as_float(magnitude(as_bits(weight))), scale);
    return e4m3_of(int32_t(size)) | (as_bits(weight) >> 24 & 0x80);
  }
};

template <class W>
struct Coder<Scheme::int8, W> {
  static FASTCONV_INLINE Scaling scaling(float largest) { return divided_scaling<W>(largest, 127.5f); }
  static FASTCONV_INLINE uint32_t encode(float weight, float scale) {
    return integer_of<W>(weight, scale, 128) & 0xFF;
  }
};

template <class W>
struct Coder<Scheme::int4, W> {
  static FASTCONV_INLINE Scaling scaling(float largest) { return divided_scaling<W>(largest, 7.5f); }
  static FASTCONV_INLINE uint32_t encode(float weight, float scale) {
    return integer_of<W>(weight, scale, 8) + 8;
  }
};

template <class W>
struct Coder<Scheme::fp8_block, W> {
  static FASTCONV_INLINE Scaling scaling(float largest) {
    const float factor = 1 / largest * 448;
    // Infinite for a block of zeros, and for one so tiny that it is zero in effect.
    return magnitude(as_bits(factor)) >= kInfinityBits ? Scaling{1, 1} : Scaling{1 / factor, factor};
  }
  static FASTCONV_INLINE uint32_t encode(float weight, float factor) {
    return e4m3_of(magnitude(as_bits(weight * factor))) | (as_bits(weight) >> 24 & 0x80);
  }
};

template <class W>
struct Coder<Scheme::nf4, W> {
  static FASTCONV_INLINE Scaling scaling(float largest) { return {largest, 1 / at_least(largest, 1e-38f)}; }

  // How many midpoints lie below. A tie takes the lower code.
  template <int I = 0>
  static FASTCONV_INLINE uint32_t encode(float weight, float factor) {
    const uint32_t above = weight * factor > (kNf4Values[I] + kNf4Values[I + 1]) / 2;
    if constexpr (I < 14)
      return above + encode<I + 1>(weight, factor);
    else
      return above;
  }
};

template <class W>
struct Coder<Scheme::nested, W> {
  static FASTCONV_INLINE Scaling scaling(float largest) { return {largest, largest == 0 ? 0 : 1 / largest}; }
  static FASTCONV_INLINE uint32_t encode(float weight, float factor) {
    const float unit = at_most(at_least(weight * factor, -1.0f), 1.0f);
    const float snapped = -1 + 2 * float(int32_t((unit + 1) * 0.5f * 65535 + 0.5f)) / 65535;
    uint32_t code = 0;
    FASTCONV_UNROLL
    for (uint32_t step = 128; step; step /= 2) {
      code += select(snapped > 0.5f * (kNestedValues[code + step - 1] + kNestedValues[code + step]), step, 0);
    }
    return factor == 0 ? 0 : code;
  }
};

// What the kernels need of a scheme, for weights in format W.
template <Scheme S, class W>
struct Quantizer : Coder<S, W> {
  using Format = W;
  using Bits = typename W::Bits;
  static constexpr Scheme kScheme = S;
  static constexpr int kValueBits = shape_of(S).value_bits;
  static constexpr int kUnitRows = shape_of(S).rows;
  static constexpr int kFixedColumns =
      S == Scheme::nested ? 0 : shape_of(S).columns;  // Its last unit is ragged.

  static FASTCONV_INLINE float weight(Bits bits, float offset) {
    return S == Scheme::nested ? as_float(bits) - offset : as_float(W::widen(bits));
  }

  // Magnitudes order as their bits do, with NaN and infinity on top, so the largest is found without
  // widening.
  static FASTCONV_INLINE Bits size(Bits bits, float offset) {
    return (S == Scheme::nested ? Bits(as_bits(weight(bits, offset))) : bits) & Bits(Bits(~Bits(0)) >> 1);
  }

  static FASTCONV_INLINE Scaling scaling_of(uint32_t largest, uint32_t& faults) {
    const uint32_t wide = W::widen(largest);
    faults |= select(magnitude(wide) >= kInfinityBits, kNotFinite, 0);
    return Coder<S, W>::scaling(as_float(wide));
  }

  static FASTCONV_INLINE void store_scale(int64_t scales, int64_t unit, float scale) {
    if constexpr (shape_of(S).wide_scale) {
      store(reinterpret_cast<char*>(scales + 4 * unit), scale);
    } else {
      store(reinterpret_cast<char*>(scales + int64_t(sizeof(Bits)) * unit), Bits(W::narrow(as_bits(scale))));
    }
  }

  static FASTCONV_INLINE uint32_t pair(uint32_t first, uint32_t second) {
    return S == Scheme::nf4 ? first << 4 | second : second << 4 | first;
  }
};

// Calls `use` with the step's Quantizer.
template <class Use>
inline __attribute__((always_inline)) auto with_quantizer(const Quantize& step, Use use) {
  if (step.scheme == Scheme::nested) return use(Quantizer<Scheme::nested, F32>{});
  return with_format(step.element, [&](auto format) {
    using W = decltype(format);
    if (step.scheme == Scheme::fp8) return use(Quantizer<Scheme::fp8, W>{});
    if (step.scheme == Scheme::int8) return use(Quantizer<Scheme::int8, W>{});
    if (step.scheme == Scheme::int4) return use(Quantizer<Scheme::int4, W>{});
    return step.scheme == Scheme::nf4 ? use(Quantizer<Scheme::nf4, W>{})
                                      : use(Quantizer<Scheme::fp8_block, W>{});
  });
}

// Dequantizing: dst = round(decode(code) * scale).

// int4 has the first of two codes in the low half of a byte, and table4 in the high half.
enum class Code : uint8_t { e4m3, int8, int4, table4, table8 };

FASTCONV_INLINE constexpr int codes_per_byte(Code code) {
  return code == Code::int4 || code == Code::table4 ? 2 : 1;
}

// The scale of element (r, c) is at
//   (first_row + r) / block_rows * scale_pitch + (first_column + r * flat_pitch + c) / block_columns.
// With a flat_pitch, blocks run on from one row into the next.
struct Dequantize {
  Code code;
  Element to;
  int64_t codes, scales, table, dst;  // Scales and table are fp32.
  int64_t rows, columns;
  int64_t first_row, first_column, block_rows, block_columns, scale_pitch, flat_pitch;
  float offset;  // Added under table8 alone.
};

// The weight in column `column` of a row, given the byte that holds its code.
FASTCONV_INLINE float decoded(Code code, uint32_t byte, int64_t column, float scale, const float* table,
                              float offset) {
  if (code == Code::e4m3) {
    const int32_t size = int32_t(byte & 0x7F);
    const uint32_t finite = select(size < 8, as_bits(float(size) * 0x1p-9f), uint32_t(size + 120 * 8) << 20);
    return as_float(select(size == 0x7F, 0x7FC00000, finite) | (byte & 0x80) << 24) * scale;
  }
  if (code == Code::int8) return float(int8_t(byte)) * scale;
  if (code == Code::int4) return float(int32_t(column & 1 ? byte >> 4 : byte & 15) - 8) * scale;
  return code == Code::table4 ? table[column & 1 ? byte & 15 : byte >> 4] * scale
                              : table[byte] * scale + offset;
}

// Merging: dst = round(base + (b @ a) * scale). The product is a chain of fused multiply-adds over the rank,
// in ascending order, so it does not depend on how the matrix is tiled.
struct Merge {
  Element from, to;
  int64_t base, b, a, dst;  // b is [rows, rank] and a is [rank, columns], both fp32.
  int64_t rows, columns, rank;
  float scale;
};

template <class From, class To>
FASTCONV_INLINE typename To::Bits merged(typename From::Bits base, float product, float scale,
                                         uint32_t& faults) {
  return narrowed<To>(as_float(From::widen(base)) + product * scale, faults);
}

}  // namespace fastconv
