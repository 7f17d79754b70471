// The few vector operations that the kernels need, at the width FASTCONV_VECTOR_BYTES.
//
// Written with the compiler's vector extensions, so any width compiles for any CPU. The few intrinsics
// have plain equivalents beside them. Everything has internal linkage: see number.h.
#pragma once

#include <utility>

#include "core/number.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace fastconv::cpu {
namespace {

constexpr int kVectorBytes = FASTCONV_VECTOR_BYTES;
constexpr int kLaneBytes = 16;  // Shuffles are cheap only within lanes of this size.
constexpr int kLineBytes = 64;
constexpr int kFloats = kVectorBytes / sizeof(float);

template <class T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
};

template <class T>
using Vector = typename VectorOf<T>::Type;

// Within each lane, alternates the elements of the low (or high) halves of `a` and `b`.
template <class T, bool High, size_t... I>
FASTCONV_INLINE Vector<T> interleave(Vector<T> a, Vector<T> b, std::index_sequence<I...>) {
  constexpr size_t lane = kLaneBytes / sizeof(T), all = sizeof...(I);
#ifdef __clang__
  return __builtin_shufflevector(a, b, (I / lane * lane + High * lane / 2 + I % lane / 2 + I % 2 * all)...);
#else
  return __builtin_shuffle(a, b,
                           Vector<T>{T(I / lane * lane + High * lane / 2 + I % lane / 2 + I % 2 * all)...});
#endif
}

// Transposes the square that each lane of `rows` forms.
template <class T, int N = kLaneBytes / sizeof(T)>
FASTCONV_INLINE void transpose_lanes(Vector<T>* rows) {
  constexpr auto elements = std::make_index_sequence<kVectorBytes / sizeof(T)>{};
#pragma GCC unroll 4
  for (int round = 1; round < N; round *= 2) {
    Vector<T> mixed[N];
#pragma GCC unroll 8
    for (int i = 0; i < N / 2; ++i) {
      mixed[2 * i] = interleave<T, false>(rows[i], rows[i + N / 2], elements);
      mixed[2 * i + 1] = interleave<T, true>(rows[i], rows[i + N / 2], elements);
    }
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) rows[i] = mixed[i];
  }
}

// a * b + c with one rounding, whether or not the CPU has an instruction for it.
FASTCONV_INLINE Vector<float> multiply_add(Vector<float> a, Vector<float> b, Vector<float> c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  for (size_t i = 0; i < kVectorBytes / sizeof(float); ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#endif
}

// table[index] in each lane. Indices are below 8.
FASTCONV_INLINE Vector<float> lookup(Vector<float> table, Vector<int32_t> index) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xFFFF, __m512i(index), table);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(table, __m256i(index));
#else
  Vector<float> found = {};
  for (size_t i = 0; i < kVectorBytes / sizeof(float); ++i) found[i] = table[index[i]];
  return found;
#endif
}

// The same among 16 floats, by the low 4 bits of each index.
FASTCONV_INLINE Vector<float> lookup16(const float* table, Vector<uint32_t> index) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xFFFF, __m512i(index), load<__m512>(table));
#elif defined(__AVX2__)
  const __m256 low = _mm256_permutevar8x32_ps(load<__m256>(table), __m256i(index));
  const __m256 high = _mm256_permutevar8x32_ps(load<__m256>(table + 8), __m256i(index));
  return _mm256_blendv_ps(low, high, __m256(index << 28));
#else
  Vector<float> found = {};
  for (int i = 0; i < kFloats; ++i) found[i] = table[index[i] & 15];
  return found;
#endif
}

// `b` if they are equal, or if either is a NaN. The compiler finds the instruction only for some constants.
FASTCONV_INLINE Vector<float> minimum(Vector<float> a, Vector<float> b) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xFFFF, a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

FASTCONV_INLINE Vector<float> maximum(Vector<float> a, Vector<float> b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xFFFF, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

FASTCONV_INLINE Vector<float> square_roots(Vector<float> values) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xFFFF, values);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(values);
#else
  for (int i = 0; i < kFloats; ++i) values[i] = __builtin_sqrtf(values[i]);
  return values;
#endif
}

// Of magnitudes below 2^22. Halves go to the even neighbour.
FASTCONV_INLINE Vector<float> nearest_wholes(Vector<float> values) {
#if defined(__AVX512F__)
  return _mm512_maskz_roundscale_ps(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
  return _mm256_round_ps(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  return values + 0x1.8p23f - 0x1.8p23f;
#endif
}

// Whether a comparison holds in any lane.
FASTCONV_INLINE bool any_lane(Vector<int32_t> holds) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(holds));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(holds));
#else
  int32_t all = 0;
  for (int i = 0; i < kFloats; ++i) all |= holds[i];
  return all;
#endif
}

// It keeps -0, as adding to zeros would not.
FASTCONV_INLINE Vector<float> broadcast(float value) { return value - Vector<float>{}; }

// Each 32-bit word at `src` in eight lanes.
template <size_t... I>
FASTCONV_INLINE Vector<uint32_t> spread_words(const char* src, std::index_sequence<I...>) {
  const Vector<uint32_t> word{uint32_t(I / 8)...}, first = load<uint32_t>(src) + Vector<uint32_t>{};
  return kFloats <= 8 ? first : word == 0 ? first : load<uint32_t>(src + 4) + Vector<uint32_t>{};
}

// Copies one cache line to an aligned `dst` without first reading it into the cache.
FASTCONV_INLINE void stream_line(char* dst, const char* src) {
#if defined(__AVX512F__)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(dst), load<__m512i>(src));
#elif defined(__AVX2__)
  for (int i = 0; i < 64; i += 32)
    _mm256_stream_si256(reinterpret_cast<__m256i*>(dst + i), load<__m256i>(src + i));
#elif defined(__SSE2__)
  for (int i = 0; i < 64; i += 16)
    _mm_stream_si128(reinterpret_cast<__m128i*>(dst + i), load<__m128i>(src + i));
#else
  memcpy(dst, src, kLineBytes);
#endif
}

// Makes streamed stores visible to other threads.
FASTCONV_INLINE void stream_fence() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

FASTCONV_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

}  // namespace
}  // namespace fastconv::cpu
