// The numbers of a search for scales on a CPU: see schemes/lanes.h. Part of kernels.cpp.
//
// A search is mostly sums in a fixed order, each step of which waits for the last. So Numbers may be several
// vectors, whose steps overlap.
#pragma once

#include "cpu/simd.h"
#include "schemes/lanes.h"

#define FASTCONV_EACH_VECTOR(Result, expression)                                      \
  Result result;                                                                      \
  _Pragma("GCC unroll 4") for (int v = 0; v < N; ++v) result.vectors[v] = expression; \
  return result

namespace fastconv::cpu {
namespace {

template <int N>
struct Mask {
  Vector<int32_t> vectors[N];

  friend FASTCONV_INLINE Mask operator&(Mask a, Mask b) {
    FASTCONV_EACH_VECTOR(Mask, a.vectors[v] & b.vectors[v]);
  }
  friend FASTCONV_INLINE Mask operator|(Mask a, Mask b) {
    FASTCONV_EACH_VECTOR(Mask, a.vectors[v] | b.vectors[v]);
  }
  friend FASTCONV_INLINE Mask operator!(Mask a) { FASTCONV_EACH_VECTOR(Mask, ~a.vectors[v]); }

  friend FASTCONV_INLINE bool any(Mask mask) {
    for (int v = 1; v < N; ++v) mask.vectors[0] |= mask.vectors[v];
    return any_lane(mask.vectors[0]);
  }
};

template <int N>
struct Numbers {
  static constexpr int kCount = N * kFloats;
  Vector<float> vectors[N];

  Numbers() = default;
  FASTCONV_INLINE Numbers(float value) {
#pragma GCC unroll 4
    for (int v = 0; v < N; ++v) vectors[v] = broadcast(value);
  }

  // The compiler's own copies would pass through memory, in narrow pieces.
  FASTCONV_INLINE Numbers(const Numbers& other) { *this = other; }
  FASTCONV_INLINE void operator=(const Numbers& other) {
#pragma GCC unroll 4
    for (int v = 0; v < N; ++v) vectors[v] = other.vectors[v];
  }

  static FASTCONV_INLINE Numbers at(const float* first) {
    FASTCONV_EACH_VECTOR(Numbers, load<Vector<float>>(first + v * kFloats));
  }
  friend FASTCONV_INLINE void store_lanes(float* first, Numbers a) {
    for (int v = 0; v < N; ++v) store(first + v * kFloats, a.vectors[v]);
  }

#define FASTCONV_OPERATOR(Result, op)                               \
  friend FASTCONV_INLINE Result operator op(Numbers a, Numbers b) { \
    FASTCONV_EACH_VECTOR(Result, a.vectors[v] op b.vectors[v]);     \
  }
  FASTCONV_OPERATOR(Numbers, +)
  FASTCONV_OPERATOR(Numbers, -)
  FASTCONV_OPERATOR(Numbers, *)
  FASTCONV_OPERATOR(Numbers, /)
  FASTCONV_OPERATOR(Mask<N>, <)
  FASTCONV_OPERATOR(Mask<N>, >)
  FASTCONV_OPERATOR(Mask<N>, ==)
  FASTCONV_OPERATOR(Mask<N>, !=)
#undef FASTCONV_OPERATOR

  friend FASTCONV_INLINE Numbers operator-(Numbers a) { FASTCONV_EACH_VECTOR(Numbers, -a.vectors[v]); }
  FASTCONV_INLINE void operator+=(Numbers other) { *this = *this + other; }

  friend FASTCONV_INLINE Numbers choose(Mask<N> mask, Numbers yes, Numbers no) {
    FASTCONV_EACH_VECTOR(Numbers, mask.vectors[v] ? yes.vectors[v] : no.vectors[v]);
  }
  friend FASTCONV_INLINE Numbers at_most(Numbers a, Numbers limit) {
    FASTCONV_EACH_VECTOR(Numbers, minimum(a.vectors[v], limit.vectors[v]));
  }
  friend FASTCONV_INLINE Numbers at_least(Numbers a, Numbers limit) {
    FASTCONV_EACH_VECTOR(Numbers, maximum(a.vectors[v], limit.vectors[v]));
  }
  friend FASTCONV_INLINE Numbers square_root(Numbers a) {
    FASTCONV_EACH_VECTOR(Numbers, square_roots(a.vectors[v]));
  }
  friend FASTCONV_INLINE Numbers nearest_whole(Numbers a) {
    FASTCONV_EACH_VECTOR(Numbers, nearest_wholes(a.vectors[v]));
  }
  friend FASTCONV_INLINE Numbers with_bits(Numbers a, uint32_t kept, uint32_t set) {
    FASTCONV_EACH_VECTOR(Numbers, Vector<float>((Vector<uint32_t>(a.vectors[v]) & kept) | set));
  }
  friend FASTCONV_INLINE Numbers look_up(const float* table, Numbers shifted) {
    FASTCONV_EACH_VECTOR(Numbers, lookup16(table, Vector<uint32_t>(shifted.vectors[v])));
  }
};

#undef FASTCONV_EACH_VECTOR

// Each 16 bytes of a vector from an address of its own, `pitch` floats after that of the ones before.
FASTCONV_INLINE Vector<uint32_t> load_apart(const float* first, int pitch) {
#if defined(__AVX512F__)
  const __m256 low = _mm256_loadu2_m128(first + pitch, first);
  const __m256 high = _mm256_loadu2_m128(first + 3 * pitch, first + 2 * pitch);
  return Vector<uint32_t>(_mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1));
#elif defined(__AVX2__)
  return Vector<uint32_t>(_mm256_loadu2_m128(first + pitch, first));
#else
  Vector<uint32_t> lanes;
  for (int lane = 0; lane < kVectorBytes / kLaneBytes; ++lane)
    memcpy(reinterpret_cast<char*>(&lanes) + lane * kLaneBytes, first + lane * pitch, kLaneBytes);
  return lanes;
#endif
}

// Gives each lane `Length` floats, which begin `Pitch` after those of the lane before.
template <int Length, int Pitch = Length, int N>
void load_runs(Numbers<N>* columns, const float* runs) {
  constexpr int square = kLaneBytes / sizeof(float);
  FASTCONV_KEEP_LOOP
  for (int v = 0; v < N; ++v, runs += kFloats * Pitch) {
    for (int column = 0; column < Length; column += square) {
      Vector<uint32_t> rows[square];
      for (int r = 0; r < square; ++r) rows[r] = load_apart(runs + r * Pitch + column, square * Pitch);
      transpose_lanes<uint32_t>(rows);
      for (int c = 0; c < square; ++c) columns[column + c].vectors[v] = Vector<float>(rows[c]);
    }
  }
}

// Returns the fp32 bits of the largest magnitude.
template <class W>
int32_t widen_batch(float* __restrict dst, const char* __restrict src, int count) {
  using Bits = typename W::Bits;
  using Signed = std::make_signed_t<Bits>;  // The portable level has only a signed vector maximum.
  Signed largest = 0;
  for (int i = 0; i < count; ++i) {
    const Bits bits = load<Bits>(src + i * sizeof(Bits));
    largest = at_least(Signed(bits & (Bits(~Bits(0)) >> 1)), largest);
    dst[i] = as_float(W::widen(bits));
  }
  return int32_t(W::widen(uint32_t(largest)));
}

}  // namespace
}  // namespace fastconv::cpu
