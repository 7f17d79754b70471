// CPU kernels for the steps in transform.h. Part of kernels.cpp, and so compiled once per instruction set.
//
// The loops are plain and free of branches, for the compiler to vectorise. A quantizer reads each unit twice,
// the second time from cache.
#pragma once

#include "core/transform.h"
#include "cpu/simd.h"

namespace fastconv::cpu {
namespace {

constexpr int kFloats = kVectorBytes / sizeof(float);
constexpr int64_t kRun = 256;  // The most weights that are encoded at a time.

template <class Q>
FASTCONV_INLINE uint32_t largest_size(const char* src, int64_t count, float offset) {
  using Bits = typename Q::Bits;
  using Signed = std::make_signed_t<Bits>;  // The portable level has only a signed vector maximum.
  Signed largest = 0;
  for (int64_t i = 0; i < count; ++i)
    largest = at_least(Signed(Q::size(load<Bits>(src + i * sizeof(Bits)), offset)), largest);
  return uint32_t(largest);
}

// The midpoints that a binary search for an NF4 code meets at one depth.
template <int Depth, size_t... I>
FASTCONV_INLINE Vector<float> midpoints(std::index_sequence<I...>) {
  constexpr size_t step = 8 >> Depth, count = 1 << Depth;
  return Vector<float>{(kNf4Values[(I % count * 2 + 1) * step - 1] + kNf4Values[(I % count * 2 + 1) * step]) /
                       2 ...};
}

// What the NF4 coder gives, with 4 comparisons instead of 15. A true comparison is -1.
FASTCONV_INLINE Vector<int32_t> nf4_codes(Vector<float> scaled) {
  constexpr auto lanes = std::make_index_sequence<kFloats>{};
  Vector<int32_t> code = -(scaled > midpoints<0>(lanes));
  code = code + code - (scaled > lookup(midpoints<1>(lanes), code));
  code = code + code - (scaled > lookup(midpoints<2>(lanes), code));
  return code + code - (scaled > lookup(midpoints<3>(lanes), code));
}

template <class Q>
FASTCONV_INLINE void encode_run(uint8_t* __restrict dst, const char* __restrict src, int64_t count,
                                float factor, float offset) {
  using Bits = typename Q::Bits;
  using Two = std::conditional_t<Q::kValueBits == 8, uint16_t, uint8_t>;
  const auto code = [&](Bits bits) { return Q::encode(Q::weight(bits, offset), factor); };
  // Two 16-bit weights share a 32-bit lane, which spares all widening shuffles and half of the narrowing
  // ones. Narrowing has its own loop, or the compiler would narrow every intermediate result instead.
  uint32_t pairs[kRun / 2];
  constexpr bool by_search =
      Q::kScheme == Scheme::nf4 && std::is_same_v<typename Q::Format, BF16> && kFloats >= 8;
  for (int64_t i = 0; by_search && i < count / 2; i += kFloats) {
    const auto both = load<Vector<uint32_t>>(src + 4 * i);
    store(pairs + i, nf4_codes(Vector<float>(both << 16) * factor) << 4 |
                         nf4_codes(Vector<float>(both & 0xFFFF0000) * factor));
  }
  for (int64_t i = 0; !by_search && i < count / 2; ++i) {
    const uint32_t both = load<uint32_t>(src + 2 * i * sizeof(Bits));
    const uint32_t first = code(Bits(both)),
                   second = code(sizeof(Bits) == 2 ? Bits(both >> 16)
                                                   : load<Bits>(src + (2 * i + 1) * sizeof(Bits)));
    pairs[i] = Q::kValueBits == 8 ? second << 8 | first : Q::pair(first, second);
  }
  for (int64_t i = 0; i < count / 2; ++i) store(dst + i * sizeof(Two), Two(pairs[i]));
  if (count % 2) dst[count - 1] = uint8_t(code(load<Bits>(src + (count - 1) * sizeof(Bits))));
}

// Units that are rows. A few go through each stage together, so that one's divisions overlap another's.
template <class Q>
uint32_t quantize_rows(const Quantize step) {
  constexpr int64_t width = sizeof(typename Q::Bits), together = Q::kFixedColumns ? 16 : 1;
  const int64_t columns = Q::kFixedColumns ? Q::kFixedColumns : step.columns,
                kept = step.keep_end - step.keep_begin;
  uint32_t faults = 0;
  for (int64_t first = 0; first < step.rows; first += together) {
    const int64_t count = smaller(together, step.rows - first);
    const char* src = reinterpret_cast<const char*>(step.src + first * columns * width);
    float factors[together];
    for (int64_t u = 0; u < count; ++u) {
      const Scaling scaling =
          Q::scaling_of(largest_size<Q>(src + u * columns * width, columns, step.offset), faults);
      Q::store_scale(step.scales, first + u, scaling.scale);
      factors[u] = scaling.factor;
    }
    for (int64_t u = 0; u < count; ++u) {
      uint8_t* dst = reinterpret_cast<uint8_t*>(step.values + (first + u) * kept * Q::kValueBits / 8);
      // Encoding is arithmetic on cached weights, so memory is free to deliver the next ones meanwhile.
      for (int64_t done = 0; done < kept; done += kRun) {
        const char* run = src + (u * columns + step.keep_begin + done) * width;
        const int64_t length = Q::kFixedColumns ? Q::kFixedColumns : smaller(kRun, kept - done);
        for (int64_t at = 0; at < length * width; at += kLineBytes)
          __builtin_prefetch(run + together * columns * width + at, 0, 2);
        encode_run<Q>(dst + done, run, length, factors[u], step.offset);
      }
    }
  }
  return faults;
}

// Square units. Several side by side are taken together, so that memory sees long runs.
template <class Q>
uint32_t quantize_blocks(const Quantize step) {
  using Bits = typename Q::Bits;
  using Signed = std::make_signed_t<Bits>;
  constexpr int64_t edge = Q::kUnitRows, width = sizeof(Bits), together = 8;
  const int64_t across = step.columns / edge;
  uint32_t faults = 0;
  for (int64_t top = 0; top < step.rows; top += edge) {
    for (int64_t first = 0; first < across; first += together) {
      const int64_t count = smaller(together, across - first), start = top * step.columns + first * edge;
      const char* src = reinterpret_cast<const char*>(step.src + start * width);
      Signed largest[together * edge] = {};
      for (int64_t r = 0; r < edge; ++r) {
        for (int64_t c = 0; c < count * edge; ++c) {
          largest[c] =
              at_least(Signed(Q::size(load<Bits>(src + (r * step.columns + c) * width), 0)), largest[c]);
        }
      }
      float factors[together];
      for (int64_t u = 0; u < count; ++u) {
        const Scaling scaling = Q::scaling_of(
            largest_size<Q>(reinterpret_cast<const char*>(largest + u * edge), edge, 0), faults);
        Q::store_scale(step.scales, top / edge * across + first + u, scaling.scale);
        factors[u] = scaling.factor;
      }
      const int64_t next =
          (first + count < across ? count * edge : edge * step.columns - first * edge) * width;
      for (int64_t r = 0; r < edge; ++r) {
        for (int64_t u = 0; u < count; ++u) {
          const int64_t at = r * step.columns + u * edge;
          for (int64_t line = 0; line < edge * width; line += kLineBytes)
            __builtin_prefetch(src + at * width + next + line, 0, 1);
          encode_run<Q>(reinterpret_cast<uint8_t*>(step.values + start + at), src + at * width, edge,
                        factors[u], 0);
        }
      }
    }
  }
  return faults;
}

uint32_t quantize_any(const Quantize& step) {
  return with_quantizer(step, [&](auto quantizer) {
    using Q = decltype(quantizer);
    if constexpr (Q::kUnitRows > 1)
      return quantize_blocks<Q>(step);
    else
      return quantize_rows<Q>(step);
  });
}

template <Code C, class To>
uint32_t dequantize(const Dequantize step) {
  using Bits = typename To::Bits;
  constexpr int per_byte = codes_per_byte(C);
  const float* table = reinterpret_cast<const float*>(step.table);
  uint32_t faults = 0;
  for (int64_t r = 0; r < step.rows; ++r) {
    const uint8_t* __restrict codes =
        reinterpret_cast<const uint8_t*>(step.codes + r * step.columns / per_byte);
    char* __restrict dst = reinterpret_cast<char*>(step.dst + r * step.columns * int64_t(sizeof(Bits)));
    const int64_t first = step.first_column + r * step.flat_pitch;
    const float* scale = reinterpret_cast<const float*>(step.scales) +
                         (step.first_row + r) / step.block_rows * step.scale_pitch +
                         first / step.block_columns;
    int64_t end = step.block_columns - first % step.block_columns;
    for (int64_t begin = 0; begin < step.columns; begin = end, end += step.block_columns) {
      const float factor = *scale++;
      const int64_t stop = smaller(end, step.columns) / per_byte;
      if constexpr (per_byte == 1) {
        for (int64_t i = begin; i < stop; ++i)
          store(dst + i * sizeof(Bits),
                narrowed<To>(decoded(C, codes[i], 0, factor, table, step.offset), faults));
      } else {
        // A block has only 16 different weights. One that overflows is a fault only if it occurs.
        uint32_t weights[16], overflows[16] = {};
        for (uint32_t code = 0; code < 16; ++code)
          weights[code] = narrowed<To>(decoded(C, code * 0x11, 0, factor, table, 0), overflows[code]);
        for (int64_t i = begin / 2; i < stop; ++i) {
          const int high = codes[i] >> 4, low = codes[i] & 15;
          store(dst + 2 * i * sizeof(Bits), Bits(weights[C == Code::int4 ? low : high]));
          store(dst + (2 * i + 1) * sizeof(Bits), Bits(weights[C == Code::int4 ? high : low]));
        }
        uint32_t any = 0;
        for (const uint32_t overflow : overflows) any |= overflow;
        for (int64_t i = begin / 2; any && i < stop; ++i)
          faults |= overflows[codes[i] >> 4] | overflows[codes[i] & 15];
      }
    }
  }
  return faults;
}

uint32_t dequantize_any(const Dequantize& step) {
  return with_format(step.to, [&](auto format) {
    using To = decltype(format);
    if (step.code == Code::e4m3) return dequantize<Code::e4m3, To>(step);
    if (step.code == Code::int8) return dequantize<Code::int8, To>(step);
    if (step.code == Code::int4) return dequantize<Code::int4, To>(step);
    return step.code == Code::table4 ? dequantize<Code::table4, To>(step)
                                     : dequantize<Code::table8, To>(step);
  });
}

constexpr int kProductRows = 4, kProductColumns = 256;

// products = b @ a, for `Rows` rows of b and `count` columns of a. Sums stay in registers over the whole
// rank.
template <int Rows>
void multiply(float (*products)[kProductColumns], const float* b, const float* a, int64_t count, int64_t rank,
              int64_t pitch) {
  int64_t c = 0;
  for (; c + 2 * kFloats <= count; c += 2 * kFloats) {
    Vector<float> sums[Rows][2] = {};
    for (int64_t k = 0; k < rank; ++k) {
      const Vector<float> left = load<Vector<float>>(a + k * pitch + c),
                          right = load<Vector<float>>(a + k * pitch + c + kFloats);
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) {
        const Vector<float> factor = b[r * rank + k] - Vector<float>{};  // A broadcast that keeps -0.
        sums[r][0] = multiply_add(factor, left, sums[r][0]);
        sums[r][1] = multiply_add(factor, right, sums[r][1]);
      }
    }
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) {
      store(products[r] + c, sums[r][0]);
      store(products[r] + c + kFloats, sums[r][1]);
    }
  }
  for (; c < count; ++c) {
    for (int r = 0; r < Rows; ++r) {
      products[r][c] = 0;
      for (int64_t k = 0; k < rank; ++k)
        products[r][c] = __builtin_fmaf(b[r * rank + k], a[k * pitch + c], products[r][c]);
    }
  }
}

template <class From, class To>
uint32_t merge(const Merge step) {
  using In = typename From::Bits;
  using Out = typename To::Bits;
  uint32_t faults = 0;
  for (int64_t column = 0; column < step.columns; column += kProductColumns) {
    const int64_t count = smaller(kProductColumns, step.columns - column);
    for (int64_t row = 0, rows; row < step.rows; row += rows) {
      rows = step.rows - row >= kProductRows ? kProductRows : 1;
      float products[kProductRows][kProductColumns];
      (rows == 1 ? multiply<1>
                 : multiply<kProductRows>)(products, reinterpret_cast<const float*>(step.b) + row * step.rank,
                                           reinterpret_cast<const float*>(step.a) + column, count, step.rank,
                                           step.columns);
      for (int64_t r = 0; r < rows; ++r) {
        const int64_t at = (row + r) * step.columns + column;
        const char* __restrict base = reinterpret_cast<const char*>(step.base + at * int64_t(sizeof(In)));
        char* __restrict dst = reinterpret_cast<char*>(step.dst + at * int64_t(sizeof(Out)));
        for (int64_t c = 0; c < count; ++c) {
          store(dst + c * sizeof(Out),
                merged<From, To>(load<In>(base + c * sizeof(In)), products[r][c], step.scale, faults));
        }
      }
    }
  }
  return faults;
}

uint32_t merge_any(const Merge& step) {
  return with_format(step.from, [&](auto from) {
    return with_format(step.to, [&](auto to) { return merge<decltype(from), decltype(to)>(step); });
  });
}

}  // namespace
}  // namespace fastconv::cpu
