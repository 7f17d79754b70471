// The CPU kernel that merges a low-rank adapter. Part of transforms.h.
#pragma once

#include "core/transform.h"
#include "cpu/dequantize.h"
#include "cpu/simd.h"

namespace fastconv::cpu {
namespace {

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
        const Vector<float> factor = broadcast(b[r * rank + k]);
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

// Turns products into merged weights, not yet rounded.
template <class From>
FASTCONV_INLINE void merge_run(float* __restrict values, const char* __restrict base, int64_t count,
                               float scale, Merge::Operation operation) {
  using Bits = typename From::Bits;
  for (int64_t c = 0; c < count; ++c)
    values[c] =
        merged(as_float(From::widen(load<Bits>(base + c * sizeof(Bits)))), values[c], scale, operation);
}

template <class From>
uint32_t merge(const Merge step) {
  // The rows of a are often a power of two apart, and then evict each other from the first cache. Those of
  // the panel are not.
  constexpr int64_t kPanelRank = 64, kPanelPitch = kProductColumns + kLineBytes / sizeof(float);
  alignas(kLineBytes) float panel[kPanelRank * kPanelPitch];
  alignas(kLineBytes) float products[kProductRows][kProductColumns];
  const bool uses_panel = step.rank <= kPanelRank && step.rows > kProductRows;
  uint32_t faults = 0;
  for (int64_t column = 0; column < step.columns; column += kProductColumns) {
    const int64_t count = smaller(kProductColumns, step.columns - column);
    const float* a = reinterpret_cast<const float*>(step.a) + column;
    for (int64_t k = 0; uses_panel && k < step.rank; ++k)
      memcpy(panel + k * kPanelPitch, a + k * step.columns, count * sizeof(float));
    for (int64_t row = 0, rows; row < step.rows; row += rows) {
      rows = step.rows - row >= kProductRows ? kProductRows : 1;
      const auto multiply_rows = rows == 1 ? multiply<1> : multiply<kProductRows>;
      multiply_rows(products, reinterpret_cast<const float*>(step.b) + row * step.rank,
                    uses_panel ? panel : a, count, step.rank, uses_panel ? kPanelPitch : step.columns);
      for (int64_t r = 0; r < rows; ++r) {
        const int64_t at = (row + r) * step.columns + column;
        const char* base = reinterpret_cast<const char*>(step.base) + at * width_of(step.from);
        // As a constant, the usual operation is compiled without the others.
        if (step.operation == Merge::add)
          merge_run<From>(products[r], base, count, step.scale, Merge::add);
        else
          merge_run<From>(products[r], base, count, step.scale, step.operation);
        char* dst = reinterpret_cast<char*>(step.dst) + at * width_of(step.to);
        faults |= narrow_run(dst, products[r], count, step.to);
      }
    }
  }
  return faults;
}

uint32_t merge_any(const Merge& step) {
  return with_format(step.from, [&](auto from) { return merge<decltype(from)>(step); });
}

}  // namespace
}  // namespace fastconv::cpu
