// The CPU kernel that merges a low-rank adapter. Part of transforms.h.
#pragma once

#include "core/transform.h"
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
          store(dst + c * sizeof(Out), merged<From, To>(load<In>(base + c * sizeof(In)), products[r][c],
                                                        step.scale, step.operation, faults));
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
