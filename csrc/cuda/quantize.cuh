// CUDA quantizers, one for each kind of unit. Part of quantize.cu.
//
// A group is reduced within a warp and read once. A row or a square has a warp or a block to itself and is
// read twice, the second time from cache.
#pragma once

#include "cuda/access.cuh"
#include "cuda/kernels.h"
#include "schemes/codes.h"

namespace fastconv::cuda {
namespace {

constexpr int kRun = 8;        // The weights that a thread loads at a time, where the addresses allow.
constexpr int kGroupRun = 16;  // In a group it takes more, because every thread works out the scale.

template <class Q, int N>
__device__ __forceinline__ uint32_t largest_of(const Pack<typename Q::Bits, N>& run, float number,
                                               uint32_t largest) {
#pragma unroll
  for (int i = 0; i < N; ++i) largest = at_least(uint32_t(Q::size(run.values[i], number)), largest);
  return largest;
}

// The largest value among each group of `lanes` neighbouring threads.
__device__ __forceinline__ uint32_t largest_among(uint32_t value, int lanes) {
  for (int distance = lanes / 2; distance; distance /= 2)
    value = at_least(value, __shfl_xor_sync(0xFFFFFFFF, value, distance));
  return value;
}

template <class Q>
__device__ __forceinline__ void write_scale(const Quantize& step, int64_t unit, Scaling scaling) {
  using Scale = typename Q::Scale;
  if (Q::widens_scales(step)) return write(step.scales + 4 * unit, Q::Format::widen(scaling.stored));
  write(step.scales + unit * int64_t(sizeof(Scale)), Scale(scaling.stored));
}

template <class Q, int N>
__device__ __forceinline__ void write_codes(int64_t address, const Pack<typename Q::Bits, N>& run,
                                            float factor, float number) {
  if constexpr (N == 1) {
    write(address, uint8_t(Q::encode(run.values[0], run.values[0], factor, number)));
  } else {
    constexpr int kPairsInWord = 16 / Q::kCodeBits;
    Pack<uint32_t, N / 2 / kPairsInWord> words = {};
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const uint32_t codes = Q::encode(run.values[2 * i], run.values[2 * i + 1], factor, number);
      words.values[i / kPairsInWord] += codes << i % kPairsInWord * 2 * Q::kCodeBits;
    }
    write(address, words);
  }
}

// A thread holds the whole group.
template <class Q>
__device__ __forceinline__ Scaling searched(const Pack<typename Q::Bits, Q::kColumns>& group, Scaling usual,
                                            float number) {
  using S = typename Q::Written;
  float weights[Q::kColumns];
#pragma unroll
  for (int i = 0; i < Q::kColumns; ++i) weights[i] = Q::weight(group.values[i], 0);
  return S::scaling_by(S::search(weights, E4m3::value(usual.stored, nullptr), number), number);
}

template <class Q>
__global__ void __launch_bounds__(kThreads) quantize_groups(const __grid_constant__ Task<Quantize> task) {
  using Bits = typename Q::Bits;
  constexpr int lanes = Q::kColumns / kGroupRun;
  const Quantize& step = task.step;
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x, unit = uint64_t(thread) / lanes;
  Pack<Bits, kGroupRun> run = {};
  if (unit < step.rows) run = read_run<Bits, kGroupRun>(step.src + thread * int64_t(sizeof run));
  uint32_t faults = 0;
  Scaling scaling = Q::scaling(largest_among(largest_of<Q>(run, 0, 0), lanes), step.number, faults);
  if (unit >= step.rows) return;
  if constexpr (Q::Written::kSearches) scaling = searched<Q>(run, scaling, step.number);
  if (threadIdx.x % lanes == 0) write_scale<Q>(step, unit, scaling);
  if constexpr (Q::kCodeBits > 0)
    write_codes<Q>(step.values + thread * (kGroupRun * Q::kCodeBits / 8), run, scaling.factor, 0);
  report(task.faults, faults);
}

// The largest value in a block.
__device__ __forceinline__ uint32_t largest_in_block(uint32_t value) {
  __shared__ uint32_t partial[kThreads / kWarp];
  value = largest_among(value, kWarp);
  if (threadIdx.x % kWarp == 0) partial[threadIdx.x / kWarp] = value;
  __syncthreads();
  for (const uint32_t other : partial) value = at_least(other, value);
  return value;
}

// Every thread of a unit works out its scaling, and the first stores it.
template <class Q>
__device__ __forceinline__ Scaling scale_unit(const Task<Quantize>& task, int64_t unit, uint32_t largest,
                                              bool is_first) {
  uint32_t faults = 0;
  const Scaling scaling = Q::scaling(largest, task.step.number, faults);
  if (is_first) {
    write_scale<Q>(task.step, unit, scaling);
    report(task.faults, faults);
  }
  return scaling;
}

// A short row would leave most of a block idle, so it gets a warp.
FASTCONV_INLINE bool has_short_rows(const Quantize& step) { return step.columns <= kThreads * kRun; }

// A row is shorter than 2^31.
template <class Q, int N>
__global__ void __launch_bounds__(kThreads) quantize_rows(const __grid_constant__ Task<Quantize> task) {
  using Bits = typename Q::Bits;
  constexpr int64_t width = sizeof(Bits);
  const Quantize& step = task.step;
  const bool by_warps = has_short_rows(step);
  const int64_t row = by_warps ? int64_t(blockIdx.x) * (kThreads / kWarp) + threadIdx.x / kWarp : blockIdx.x;
  const uint32_t threads = by_warps ? kWarp : kThreads, begin = (threadIdx.x & (threads - 1)) * N;
  const uint32_t columns = row < step.rows ? uint32_t(step.columns) : 0;
  const int64_t src = step.src + row * columns * width;
  uint32_t largest = 0;
#pragma unroll 2
  for (uint32_t i = begin; i < columns; i += threads * N)
    largest = largest_of<Q>(read_run<Bits, N>(src + i * width), step.number, largest);
  largest = by_warps ? largest_among(largest, kWarp) : largest_in_block(largest);
  if (row >= step.rows) return;
  [[maybe_unused]] const Scaling scaling = scale_unit<Q>(task, row, largest, begin == 0);
  if constexpr (Q::kCodeBits > 0) {
    const uint32_t kept = uint32_t(step.keep_end - step.keep_begin);
    const int64_t first = src + step.keep_begin * width, dst = step.values + row * kept;
#pragma unroll 1
    for (uint32_t i = begin; i < kept; i += threads * N)
      write_codes<Q>(dst + i, read_run<Bits, N>(first + i * width), scaling.factor, step.number);
  }
}

// A thread keeps to its N columns, and takes every few rows.
template <class Q, int N>
__global__ void __launch_bounds__(kThreads) quantize_squares(const __grid_constant__ Task<Quantize> task) {
  using Bits = typename Q::Bits;
  constexpr int edge = Q::kColumns, kRowThreads = edge / N, kRowsApart = kThreads / kRowThreads;
  const Quantize& step = task.step;
  const uint32_t across = uint32_t(divided_up(step.columns, edge));
  const int64_t top = int64_t(blockIdx.x / across) * edge;
  const int64_t column = int64_t(blockIdx.x % across) * edge + threadIdx.x % kRowThreads * N;
  const int64_t begin = (top + threadIdx.x / kRowThreads) * step.columns + column;
  const int64_t end = column < step.columns ? at_most(top + edge, step.rows) * step.columns : 0;
  const auto run_at = [&](int64_t at) { return read_run<Bits, N>(step.src + at * int64_t(sizeof(Bits))); };
  uint32_t largest = 0;
  for (int64_t at = begin; at < end; at += kRowsApart * step.columns)
    largest = largest_of<Q>(run_at(at), 0, largest);
  const Scaling scaling = scale_unit<Q>(task, blockIdx.x, largest_in_block(largest), threadIdx.x == 0);
#pragma unroll 1
  for (int64_t at = begin; at < end; at += kRowsApart * step.columns)
    write_codes<Q>(step.values + at, run_at(at), scaling.factor, 0);
}

bool moves_in_runs(const Quantize& step) {
  return step.src % 16 == 0 && (step.values | step.columns | step.keep_begin | step.keep_end) % kRun == 0;
}

template <class S>
void launch_quantize(InRows, const Quantize& step, uint32_t* faults, cudaStream_t stream) {
  const int64_t blocks = blocks_for(step.rows, has_short_rows(step) ? kThreads / kWarp : 1);
  with_quantizer<S>(step.element, [&](auto quantizer) {
    using Q = decltype(quantizer);
    start(moves_in_runs(step) ? quantize_rows<Q, kRun> : quantize_rows<Q, 1>, {step, faults}, blocks, stream);
  });
}

template <class S>
void launch_quantize(InSquares, const Quantize& step, uint32_t* faults, cudaStream_t stream) {
  const int64_t squares = blocks_for(step.rows, S::kUnit.rows) * blocks_for(step.columns, S::kUnit.columns);
  with_quantizer<S>(step.element, [&](auto quantizer) {
    using Q = decltype(quantizer);
    start(moves_in_runs(step) ? quantize_squares<Q, kRun> : quantize_squares<Q, 1>, {step, faults}, squares,
          stream);
  });
}

template <class S>
void launch_quantize(InGroups, const Quantize& step, uint32_t* faults, cudaStream_t stream) {
  const int64_t written = at_least(kGroupRun * S::kCodeBits / 8, 1);
  require(step.src % 16 == 0 && step.values % written == 0,
          "quantizing groups needs aligned buffers on a GPU");
  const int64_t blocks = blocks_for(step.rows * step.columns, kThreads * kGroupRun);
  with_quantizer<S>(step.element, [&](auto quantizer) {
    start(quantize_groups<decltype(quantizer)>, {step, faults}, blocks, stream);
  });
}

}  // namespace
}  // namespace fastconv::cuda
