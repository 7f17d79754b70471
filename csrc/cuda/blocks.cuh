// The CUDA quantizer for schemes whose blocks hold their own scales. Part of quantize.cu.
//
// A thread fits one run, which it keeps in registers, with the arithmetic of one lane on a CPU. The fits meet
// in shared memory, where the first threads count their units and encode a block each. The bytes then leave
// as one coalesced run.
#pragma once

#include "cuda/quantize.cuh"
#include "schemes/ggml.h"

namespace fastconv::cuda {
namespace {

// Of the run that begins at `at` in the step. A thread sums the squares that it needs by itself, since
// their order is fixed.
template <class S>
__device__ __forceinline__ ggml::Fit<float> fit_run(const Quantize& step, int64_t at, uint32_t& faults) {
  const ggml::StoredWeights all{step.src, step.element}, weights = all.from(at);
  float run[S::kRun];
  int32_t largest = 0;
#pragma unroll
  for (int i = 0; i < S::kRun; ++i) {
    run[i] = weights[i];
    largest = at_least(magnitude(as_bits(run[i])), largest);
  }
  faults = ggml::fault_of(largest);
  if constexpr (S::kWeighted) {
    constexpr int over = S::kSpread.over;
    const int column = int(at % step.columns), spread = over == ggml::kWholeRow ? int(step.columns) : over;
    float squares = 0, importance[S::kRun];
    if constexpr (over != 0) squares = ggml::sum_of_squares(weights.from(-(column % spread)), spread);
#pragma unroll
    for (int i = 0; i < S::kRun; ++i) importance[i] = read<float>(step.importance + 4 * (column + i));
    ggml::weigh<S>(importance, run, squares, step);
    return S::fit(run, importance);
  } else {
    return S::fit(run);
  }
}

// Of the scales or the shifts of the block whose first run this is.
template <class S>
__device__ __forceinline__ void count_units(ggml::Fits<kThreads>& fits, int which, int first) {
  float numbers[S::kRuns], totals[S::kRuns];
#pragma unroll
  for (int run = 0; run < S::kRuns; ++run) {
    numbers[run] = fits.numbers[which][first + run];
    totals[run] = fits.total[first + run];
  }
  fits.units[which][first] = S::count_units(numbers, totals);
#pragma unroll
  for (int run = 0; run < S::kRuns; ++run) fits.numbers[which][first + run] = numbers[run];
}

// What the bytes of blocks are written in.
template <class S>
using BlockWord = std::conditional_t<S::kCell.bytes % 2, uint8_t, uint16_t>;

// Without the second bound the compiler spills part of a run, to fit one more block on a multiprocessor.
template <class S>
__global__ void __launch_bounds__(kThreads, 1) quantize_blocks(const __grid_constant__ Task<Quantize> task) {
  using Word = BlockWord<S>;
  constexpr int block_weights = S::kCell.columns, block_bytes = S::kCell.bytes, word_bytes = sizeof(Word);
  constexpr int runs = S::kRuns, together = kThreads / runs;
  __shared__ ggml::Fits<kThreads> fits;
  __shared__ uint8_t codes[together][block_weights + 4];  // The extra word spreads threads over the banks.
  __shared__ Word encoded[together * block_bytes / word_bytes];

  const Quantize& step = task.step;
  const int64_t first = int64_t(blockIdx.x) * together, blocks = step.rows * step.columns / block_weights;
  const int count = int(at_most<int64_t>(together, blocks - first)), thread = int(threadIdx.x);
  uint32_t faults = 0;

  if (thread < count * runs)
    fits.put(thread, fit_run<S>(step, first * block_weights + thread * S::kRun, faults));
  __syncthreads();
  if constexpr (S::kCounted > 0) {
    if (thread < count * S::kCounted) count_units<S>(fits, thread % S::kCounted, thread / S::kCounted * runs);
    __syncthreads();
  }
  if (thread < count) {
    const auto weights = ggml::StoredWeights{step.src, step.element}.from((first + thread) * block_weights);
    uint8_t* block = reinterpret_cast<uint8_t*>(encoded) + thread * block_bytes;
    faults |= S::encode(weights, fits, thread * runs, codes[thread], block);
  }
  __syncthreads();
  for (int i = thread; i < count * block_bytes / word_bytes; i += kThreads)
    write(step.values + first * block_bytes + word_bytes * i, load<Word>(encoded + i));
  report(task.faults, faults);
}

template <class S>
void launch_quantize(InBlocks, const Quantize& step, uint32_t* faults, cudaStream_t stream) {
  require(step.values % sizeof(BlockWord<S>) == 0, "blocks must begin at an even address on a GPU");
  const int64_t runs = step.rows * step.columns / S::kRun;
  start(quantize_blocks<S>, {step, faults}, blocks_for(runs, kThreads), stream);
}

}  // namespace
}  // namespace fastconv::cuda
