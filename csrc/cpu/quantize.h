// CPU quantizers, one for each kind of unit. Part of transforms.h.
//
// The loops are plain and free of branches, for the compiler to vectorise. Each unit is read twice, the
// second time from cache. Encoding is arithmetic on cached weights, so memory is asked for the next ones
// meanwhile.
#pragma once

#include "cpu/groups_avx2.h"
#include "cpu/lanes.h"
#include "schemes/nf4.h"
#include "schemes/nvfp4.h"

namespace fastconv::cpu {
namespace {

constexpr int64_t kEncodedRun = 256;  // The most weights that are encoded at a time.

FASTCONV_INLINE void prefetch(const char* start, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kLineBytes) __builtin_prefetch(start + at, 0, 2);
}

template <class Q>
FASTCONV_INLINE uint32_t largest_size(const char* src, int64_t count, float number) {
  using Bits = typename Q::Bits;
  using Signed = std::make_signed_t<Bits>;  // The portable level has only a signed vector maximum.
  Signed largest = 0;
  for (int64_t i = 0; i < count; ++i)
    largest = at_least(Signed(Q::size(load<Bits>(src + i * sizeof(Bits)), number)), largest);
  return uint32_t(largest);
}

template <class Q>
FASTCONV_INLINE void store_scale(const Quantize& step, int64_t unit, Scaling scaling) {
  using Scale = typename Q::Scale;
  char* scales = reinterpret_cast<char*>(step.scales);
  if (Q::widens_scales(step)) return store(scales + 4 * unit, Q::Format::widen(scaling.stored));
  store(scales + unit * sizeof(Scale), Scale(scaling.stored));
}

// The midpoints that a binary search for an NF4 code meets at one depth.
template <int Depth, size_t... I>
FASTCONV_INLINE Vector<float> midpoints(std::index_sequence<I...>) {
  constexpr size_t step = 8 >> Depth, count = 1 << Depth;
  return Vector<float>{nf4_midpoint((I % count * 2 + 1) * step - 1)...};
}

// What Nf4::code gives, with 4 comparisons instead of 15. A true comparison is -1.
FASTCONV_INLINE Vector<int32_t> nf4_codes(Vector<float> scaled) {
  constexpr auto lanes = std::make_index_sequence<kFloats>{};
  Vector<int32_t> code = -(scaled > midpoints<0>(lanes));
  code = code + code - (scaled > lookup(midpoints<1>(lanes), code));
  code = code + code - (scaled > lookup(midpoints<2>(lanes), code));
  return code + code - (scaled > lookup(midpoints<3>(lanes), code));
}

// `factor_of` gives the factor of each pair of weights.
template <class Q, class Factors>
FASTCONV_INLINE void encode_run(char* __restrict dst, const char* __restrict src, int64_t count,
                                Factors factor_of, float number) {
  using Bits = typename Q::Bits;
  using Two = std::conditional_t<Q::kCodeBits == 8, uint16_t, uint8_t>;
  // Two 16-bit weights share a 32-bit lane, which spares all widening shuffles and half of the narrowing
  // ones. Narrowing has its own loop, or the compiler would narrow every intermediate result instead.
  uint32_t pairs[kEncodedRun / 2];
  if constexpr (std::is_same_v<Q, Quantizer<Nf4, BF16>> && kFloats >= 8) {
    for (int64_t i = 0; i < count / 2; i += kFloats) {
      const auto both = load<Vector<uint32_t>>(src + 4 * i);
      const float factor = factor_of(i);
      store(pairs + i, nf4_codes(Vector<float>(both << 16) * factor) << 4 |
                           nf4_codes(Vector<float>(both & 0xFFFF0000) * factor));
    }
  } else {
    for (int64_t i = 0; i < count / 2; ++i) {
      const uint32_t word = load<uint32_t>(src + 2 * i * sizeof(Bits));
      const Bits second = sizeof(Bits) == 2 ? Bits(word >> 16) : load<Bits>(src + (2 * i + 1) * sizeof(Bits));
      pairs[i] = Q::encode(Bits(word), second, factor_of(i), number);
    }
  }
  for (int64_t i = 0; i < count / 2; ++i) store(dst + i * sizeof(Two), Two(pairs[i]));
  if (Q::kCodeBits == 8 && count % 2) {
    const Bits last = load<Bits>(src + (count - 1) * sizeof(Bits));
    dst[count - 1] = char(Q::encode(last, last, factor_of(count / 2), number));
  }
}

template <class Q>
uint32_t quantize_rows(const Quantize step) {
  constexpr int64_t width = sizeof(typename Q::Bits);
  const int64_t kept = step.keep_end - step.keep_begin;
  uint32_t faults = 0;
  for (int64_t row = 0; row < step.rows; ++row) {
    const char* src = reinterpret_cast<const char*>(step.src) + row * step.columns * width;
    const Scaling scaling = Q::scaling(largest_size<Q>(src, step.columns, step.number), step.number, faults);
    store_scale<Q>(step, row, scaling);
    if constexpr (Q::kCodeBits > 0) {
      char* dst = reinterpret_cast<char*>(step.values) + row * kept;
      for (int64_t done = 0; done < kept; done += kEncodedRun) {
        const char* run = src + (step.keep_begin + done) * width;
        const int64_t count = smaller(kEncodedRun, kept - done);
        prefetch(run + step.columns * width, count * width);
        encode_run<Q>(dst + done, run, count, [=](int64_t) { return scaling.factor; }, step.number);
      }
    }
  }
  return faults;
}

constexpr int64_t kBatchWeights = 2048;

template <class Q>
FASTCONV_INLINE void largest_of_groups(const char* src, int64_t count, uint32_t* largest) {
  constexpr int64_t bytes = Q::kColumns * sizeof(typename Q::Bits);
  int64_t u = 0;
#ifdef __AVX2__
  for (; sizeof(typename Q::Bits) == 2 && u + 8 <= count; u += 8)
    largest_of_eight<Q::kColumns>(src + u * bytes, largest + u);
#endif
  for (; u < count; ++u) largest[u] = largest_size<Q>(src + u * bytes, Q::kColumns, 0);
}

// Encodes groups, given their stored scales and their factors.
template <class Q>
struct GroupEncoder {
  explicit GroupEncoder(const Quantize&) {}

  FASTCONV_INLINE void operator()(char* dst, const char* src, int64_t groups, const uint32_t*,
                                  const float* factors) const {
    constexpr int pairs = Q::kColumns / 2;
    float spread[kEncodedRun / 2];
    for (int64_t u = 0; u < groups; ++u) {
      for (int64_t i = 0; i < pairs; ++i) spread[u * pairs + i] = factors[u];
    }
    encode_run<Q>(dst, src, groups * Q::kColumns, [&](int64_t pair) { return spread[pair]; }, 0);
  }
};

#ifdef __AVX2__
template <>
struct GroupEncoder<Quantizer<Nvfp4, BF16>> {
  explicit GroupEncoder(const Quantize& step) : thresholds(step.number) {}

  FASTCONV_INLINE void operator()(char* dst, const char* src, int64_t groups, const uint32_t* stored,
                                  const float* factors) const {
    int64_t u = 0;
    for (; u + 4 <= groups; u += 4) thresholds.encode_four(dst + 8 * u, src + 32 * u, stored + u);
    for (; u < groups; ++u)
      encode_run<Quantizer<Nvfp4, BF16>>(
          dst + 8 * u, src + 32 * u, 16, [&](int64_t) { return factors[u]; }, 0);
  }

  Nvfp4Thresholds<BF16> thresholds;
};

template <>
struct GroupEncoder<Quantizer<Nvfp4Search, BF16>> : GroupEncoder<Quantizer<Nvfp4, BF16>> {
  using GroupEncoder<Quantizer<Nvfp4, BF16>>::GroupEncoder;
};
#endif

// Replaces the scalings of a batch of groups, given their weights in fp32.
template <class S>
void search_scales(const float* weights, int64_t groups, float number, uint32_t* stored, float* factors) {
  using F = Numbers<2>;
  constexpr int size = S::kUnit.columns;
  float scales[kBatchWeights / size] = {};
  for (int64_t u = 0; u < groups; ++u) scales[u] = E4m3::value(stored[u], nullptr);
  for (int64_t u = 0; u < groups; u += F::kCount) {
    F columns[size];
    load_runs<size>(columns, weights + u * size);
    store_lanes(scales + u, S::search(columns, F::at(scales + u), number));
  }
  for (int64_t u = 0; u < groups; ++u) {
    const Scaling scaling = S::scaling_by(scales[u], number);
    stored[u] = scaling.stored;
    factors[u] = scaling.factor;
  }
}

// A batch of groups goes through each stage together, so that their scales are worked out in vectors too.
template <class Q>
uint32_t quantize_groups(const Quantize step) {
  constexpr int64_t width = sizeof(typename Q::Bits), size = Q::kColumns;
  constexpr int64_t kBatch = kBatchWeights / size, kInRun = kEncodedRun / size;
  [[maybe_unused]] const GroupEncoder<Q> encode(step);
  uint32_t faults = 0;
  for (int64_t first = 0; first < step.rows; first += kBatch) {
    const int64_t count = smaller(kBatch, step.rows - first);
    const char* src = reinterpret_cast<const char*>(step.src) + first * size * width;
    uint32_t largest[kBatch], stored[kBatch];
    float factors[kBatch];
    largest_of_groups<Q>(src, count, largest);
    for (int64_t u = 0; u < count; ++u) {
      const Scaling scaling = Q::scaling(largest[u], step.number, faults);
      stored[u] = scaling.stored;
      factors[u] = scaling.factor;
    }
    if constexpr (Q::Written::kSearches) {
      alignas(kLineBytes) float weights[kBatchWeights];
      widen_batch<typename Q::Format>(weights, src, int(count * size));
      for (int64_t i = count * size; i < kBatchWeights; ++i) weights[i] = 0;
      search_scales<typename Q::Written>(weights, count, step.number, stored, factors);
    }
    for (int64_t u = 0; u < count; ++u) store_scale<Q>(step, first + u, {stored[u], 0});
    if constexpr (Q::kCodeBits > 0) {
      for (int64_t done = 0; done < count; done += kInRun) {
        const char* run = src + done * size * width;
        char* dst = reinterpret_cast<char*>(step.values) + (first + done) * size * Q::kCodeBits / 8;
        prefetch(run + kBatchWeights * width, kEncodedRun * width);
        encode(dst, run, smaller(kInRun, count - done), stored + done, factors + done);
      }
    }
  }
  return faults;
}

// Several squares side by side are taken together, so that memory sees long runs.
template <class Q>
uint32_t quantize_squares(const Quantize step) {
  using Bits = typename Q::Bits;
  using Signed = std::make_signed_t<Bits>;
  constexpr int64_t edge = Q::kColumns, width = sizeof(Bits), kBand = 8 * edge;
  const int64_t across = divided_up(step.columns, edge), pitch = step.columns * width;
  uint32_t faults = 0;
  for (int64_t top = 0; top < step.rows; top += edge) {
    for (int64_t left = 0; left < step.columns; left += kBand) {
      const int64_t rows = smaller(edge, step.rows - top), columns = smaller(kBand, step.columns - left);
      const char* src = reinterpret_cast<const char*>(step.src) + top * pitch + left * width;
      char* dst = reinterpret_cast<char*>(step.values) + top * step.columns + left;
      Signed largest[kBand] = {};
      for (int64_t r = 0; r < rows; ++r) {
        for (int64_t c = 0; c < columns; ++c)
          largest[c] = at_least(Signed(Q::size(load<Bits>(src + r * pitch + c * width), 0)), largest[c]);
      }
      float factors[kBand / edge];
      for (int64_t c = 0; c < columns; c += edge) {
        const uint32_t size = largest_size<Q>(reinterpret_cast<const char*>(largest + c), edge, 0);
        const Scaling scaling = Q::scaling(size, step.number, faults);
        store_scale<Q>(step, top / edge * across + (left + c) / edge, scaling);
        factors[c / edge] = scaling.factor;
      }
      const int64_t to_next = left + kBand < step.columns ? kBand * width : edge * pitch - left * width;
      for (int64_t r = 0; r < rows; ++r) {
        for (int64_t c = 0; c < columns; c += edge) {
          const char* run = src + r * pitch + c * width;
          const float factor = factors[c / edge];
          prefetch(run + to_next, edge * width);
          encode_run<Q>(
              dst + r * step.columns + c, run, smaller(edge, columns - c), [=](int64_t) { return factor; },
              0);
        }
      }
    }
  }
  return faults;
}

template <class S>
uint32_t quantize(InRows, const Quantize& step) {
  return with_quantizer<S>(step.element, [&](auto q) { return quantize_rows<decltype(q)>(step); });
}

template <class S>
uint32_t quantize(InGroups, const Quantize& step) {
  return with_quantizer<S>(step.element, [&](auto q) { return quantize_groups<decltype(q)>(step); });
}

template <class S>
uint32_t quantize(InSquares, const Quantize& step) {
  return with_quantizer<S>(step.element, [&](auto q) { return quantize_squares<decltype(q)>(step); });
}

}  // namespace
}  // namespace fastconv::cpu
