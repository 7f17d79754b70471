// CPU kernels for schemes whose blocks hold their own scales. Part of kernels.cpp, like transforms.h.
//
// A few blocks at a time are widened to floats. Their runs are transposed into lanes, so one pass of a
// scheme's search fits as many runs as there are lanes. The blocks' scales are then treated alike.
#pragma once

#include <algorithm>

#include "cpu/dequantize.h"
#include "cpu/lanes.h"
#include "schemes/ggml.h"

namespace fastconv::cpu {
namespace {

// The fewest weights of a batch, which stay in the first cache.
constexpr int kWidened = 1024;

// Whole blocks, and whole Numbers of both runs and blocks. Lanes past the last fit what was there before.
template <class S>
class BlockBatch {
 public:
  using F = Numbers<S::kVectors>;
  static constexpr int kBlock = S::kCell.columns, kBlockLanes = std::max(kFloats * kBlock, kWidened);
  static constexpr int kWeights = std::max(F::kCount * S::kRun, kBlockLanes), kRuns = kWeights / S::kRun;

  explicit BlockBatch(const Quantize& step) : step_(step) {}

  // Quantizes `count` of the step's weights, from `first` on. Returns the faults.
  uint32_t quantize(int64_t first, int count) {
    const char* src = reinterpret_cast<const char*>(step_.src + first * width_of(step_.element));
    const int32_t largest = with_format(
        step_.element, [&](auto format) { return widen_batch<decltype(format)>(weights_, src, count); });
    if (const uint32_t fault = ggml::fault_of(largest)) return fault;
    if constexpr (S::kWeighted) find_importance(first, count);
    for (int run = 0; run < count / S::kRun; run += F::kCount) fit_runs(run);
    if constexpr (S::kCounted > 0) {
      for (int run = 0; run < count / S::kRun; run += kFloats * S::kRuns) count_units(run);
    }
    uint8_t* block = reinterpret_cast<uint8_t*>(step_.values) + first / kBlock * S::kCell.bytes;
    // A short run fills no vector of bytes, so its codes are narrowed only as they are packed.
    alignas(kLineBytes) std::conditional_t<(S::kRuns > 1), int32_t, uint8_t> codes[kBlock];
    uint32_t faults = 0;
    for (int at = 0; at < count; at += kBlock, block += S::kCell.bytes)
      faults |= S::encode(weights_ + at, fits_, at / S::kRun, codes, block);
    return faults;
  }

 private:
  void find_importance(int64_t first, int count) {
    if constexpr (S::kSpread.over > 0) {
      for (int block = 0; block < count / kBlock; block += kFloats) sum_squares_of_blocks(block);
    }
    int64_t column = first % step_.columns;
    for (int at = 0; at < count; at += kBlock, column = (column + kBlock) % step_.columns) {
      memcpy(importance_ + at, reinterpret_cast<const float*>(step_.importance) + column,
             kBlock * sizeof(float));
      if constexpr (S::kSpread.over == ggml::kWholeRow) {
        if (column == 0) row_squares_ = sum_squares_of_row(first + at);
        squares_[at / S::kRun] = row_squares_;
      }
    }
  }

  void sum_squares_of_blocks(int first) {
    Numbers<1> sums = 0.0f, columns[S::kRun];
    for (int at = 0; at < kBlock; at += S::kRun) {
      load_runs<S::kRun, kBlock>(columns, weights_ + first * kBlock + at);
      for (const Numbers<1>& column : columns) sums += column * column;
    }
    for (int run = 0; run < kFloats * S::kRuns; ++run)
      squares_[first * S::kRuns + run] = sums.vectors[0][run / S::kRuns];
  }

  float sum_squares_of_row(int64_t first) const {
    return ggml::sum_of_squares(ggml::StoredWeights{step_.src, step_.element}.from(first),
                                int(step_.columns));
  }

  void fit_runs(int first) {
    F columns[S::kRun];
    load_runs<S::kRun>(columns, weights_ + first * S::kRun);
    if constexpr (S::kWeighted) {
      F importance[S::kRun];
      load_runs<S::kRun>(importance, importance_ + first * S::kRun);
      ggml::weigh<S>(importance, columns, F::at(squares_ + first), step_);
      fits_.put(first, S::fit(columns, importance));
    } else {
      fits_.put(first, S::fit(columns));
    }
  }

  // For a block in each lane, the first of which begins with this run.
  void count_units(int first) {
    Numbers<1> numbers[S::kRuns], totals[S::kRuns];
    load_runs<S::kRuns>(totals, fits_.total + first);
    FASTCONV_KEEP_LOOP
    for (int which = 0; which < S::kCounted; ++which) {
      load_runs<S::kRuns>(numbers, fits_.numbers[which] + first);
      const Numbers<1> units = S::count_units(numbers, totals);
      for (int lane = 0; lane < kFloats; ++lane) {
        const int at = first + lane * S::kRuns;
        fits_.units[which][at] = units.vectors[0][lane];
        for (int run = 0; run < S::kRuns; ++run)
          fits_.numbers[which][at + run] = numbers[run].vectors[0][lane];
      }
    }
  }

  const Quantize step_;
  float row_squares_ = 0;
  alignas(kLineBytes) float weights_[kWeights] = {};
  alignas(kLineBytes) float importance_[S::kWeighted ? kWeights : 1] = {};
  alignas(kLineBytes) float squares_[kRuns] = {};  // For each run, the sum over its block or row.
  alignas(kLineBytes) ggml::Fits<kRuns> fits_ = {};
};

template <class S>
uint32_t quantize(InBlocks, const Quantize& step) {
  BlockBatch<S> batch(step);
  const int64_t total = step.rows * step.columns;
  uint32_t faults = 0;
  for (int64_t done = 0; done < total && !(faults & kNotFinite); done += batch.kWeights)
    faults |= batch.quantize(done, int(smaller(batch.kWeights, total - done)));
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
