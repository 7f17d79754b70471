// CPU kernels for schemes whose blocks hold their own scales. Part of kernels.cpp, like transforms.h.
//
// A few blocks at a time are widened to floats. Their runs are transposed into the lanes of a vector, so one
// pass of a scheme's scalar search fits as many runs as there are lanes.
#pragma once

#include "cpu/dequantize.h"
#include "cpu/simd.h"
#include "schemes/ggml.h"

namespace fastconv::cpu {
namespace {

// The weights of a batch: whole blocks and whole vectors of runs, which stay in the first cache.
constexpr int kWidened = 1024;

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

// Each 16 bytes of a vector from an address of its own, `pitch` floats after that of the ones before.
FASTCONV_INLINE Vector<uint32_t> load_lanes(const float* first, int pitch) {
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

// Fits the runs from `first` on, one in each lane.
template <class S, class Fits>
FASTCONV_INLINE void fit_runs(const float* weights, Fits& fits, int first) {
  constexpr int square = kLaneBytes / sizeof(float);
  Vector<float> columns[S::kRun];
  for (int column = 0; column < S::kRun; column += square) {
    Vector<uint32_t> rows[square];
    for (int r = 0; r < square; ++r)
      rows[r] = load_lanes(weights + (first + r) * S::kRun + column, square * S::kRun);
    transpose_lanes<uint32_t>(rows);
    for (int c = 0; c < square; ++c) columns[column + c] = Vector<float>(rows[c]);
  }
  const ggml::Fit<Vector<float>> fit = S::fit(columns);
  store(fits.scale + first, fit.scale);
  store(fits.offset + first, fit.offset);
  store(fits.factor + first, fit.factor);
  store(fits.origin + first, fit.origin);
}

template <class S>
uint32_t quantize(InBlocks, const Quantize& step) {
  constexpr int block_weights = S::kCell.columns, lanes = kVectorBytes / sizeof(float);
  alignas(kLineBytes) float weights[kWidened] = {};  // Lanes past the last run fit what was there before.
  alignas(kLineBytes) ggml::Fit<float[kWidened / S::kRun]> fits;
  alignas(kLineBytes) uint8_t codes[block_weights];
  const int64_t total = step.rows * block_weights;
  uint8_t* block = reinterpret_cast<uint8_t*>(step.values);
  uint32_t faults = 0;
  for (int64_t done = 0; done < total; done += kWidened) {
    const int count = int(smaller(kWidened, total - done));
    const char* src = reinterpret_cast<const char*>(step.src + done * width_of(step.element));
    const int32_t largest = with_format(
        step.element, [&](auto format) { return widen_batch<decltype(format)>(weights, src, count); });
    if (const uint32_t fault = ggml::fault_of(largest)) return fault;
    for (int run = 0; run < count / S::kRun; run += lanes) fit_runs<S>(weights, fits, run);
    for (int at = 0; at < count; at += block_weights, block += S::kCell.bytes)
      faults |= S::encode(weights + at, fits, at / S::kRun, codes, block);
  }
  return faults;
}

template <class S>
FASTCONV_INLINE void decode_block(float* __restrict weights, const uint8_t* __restrict block) {
#pragma GCC unroll 16
  for (int stretch = 0; stretch < S::kCell.columns / S::kStretch; ++stretch) {
    for (int j = 0; j < S::kStretch; ++j) weights[stretch * S::kStretch + j] = S::weight(block, stretch, j);
  }
}

template <class S>
uint32_t dequantize(InBlocks, const Dequantize& step) {
  constexpr int block_weights = S::kCell.columns;
  alignas(kLineBytes) float weights[kWidened];
  const int64_t total = step.rows * step.columns;
  const uint8_t* block = reinterpret_cast<const uint8_t*>(step.codes);
  uint32_t faults = 0;
  for (int64_t done = 0; done < total; done += kWidened) {
    const int count = int(smaller(kWidened, total - done));
    for (int at = 0; at < count; at += block_weights, block += S::kCell.bytes) {
      decode_block<S>(weights + at, block);
    }
    faults |=
        narrow_run(reinterpret_cast<char*>(step.dst + done * width_of(step.to)), weights, count, step.to);
  }
  return faults;
}

}  // namespace
}  // namespace fastconv::cpu
