// Merging a low-rank adapter, with the CPU's order of multiply-adds.
//
// A thread keeps the products of 8 rows and 4 columns in registers. So each step of the rank costs it one
// load of `a`, which the block's other warps find in cache, and two broadcasts of `b` from shared memory, for
// 32 multiply-adds. A matrix whose rows are ragged takes one column to a thread.
#include "cuda/batch.cuh"
#include "cuda/kernels.h"
#include "cuda/narrow.cuh"

namespace fastconv::cuda {
namespace {

constexpr int kRows = 8, kWideColumns = 4;  // Of a thread. A warp's threads share their rows.
constexpr int kWarps = kThreads / kWarp;

struct MergeTask {
  Merge step;
  uint32_t* faults;
  Divisor across;  // The blocks side by side.
};

// What one thread makes.
template <int N>
struct Patch {
  int top, rows;  // Fewer than kRows at the lower edge, and none beyond any edge.
  int column;
  Pack<float, N> values[kRows];
};

// All threads of a block must call it.
template <int N>
__device__ __forceinline__ void multiply(const Merge& step, Patch<N>& patch) {
  __shared__ Pack<float, kRows> factors[kWarps][kWarp];  // A warp's rows of b, at 32 steps of the rank.
  const int warp = int(threadIdx.x / kWarp), lane = int(threadIdx.x % kWarp), rank = int(step.rank);
  const int64_t pitch = 4 * step.columns;
  int64_t a = step.a + 4 * int64_t(patch.column);
  for (int first = 0; first < rank; first += kWarp) {
    const int count = at_most(rank - first, kWarp);
    if (first) __syncthreads();
    if (lane < count) {
      Pack<float, kRows> column;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const uint32_t row = uint32_t(at_most(patch.top + r, int(step.rows) - 1));
        column.values[r] = read<float>(step.b + 4 * int64_t(row * uint32_t(rank) + uint32_t(first + lane)));
      }
      factors[warp][lane] = column;
    }
    __syncthreads();
    if (patch.rows <= 0) continue;
#pragma unroll 4
    for (int k = 0; k < count; ++k, a += pitch) {
      const Pack<float, N> across = read_run<float, N>(a);
      const Pack<float, kRows> down = factors[warp][k];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int c = 0; c < N; ++c)
          patch.values[r].values[c] = fmaf(down.values[r], across.values[c], patch.values[r].values[c]);
      }
    }
  }
}

// Turns products into merged weights, not yet rounded. Rows past the edge repeat the last, so no load waits.
template <class From, int N>
__device__ __forceinline__ void add_base(const Merge& step, Patch<N>& patch, Merge::Operation operation) {
  using Bits = typename From::Bits;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const uint32_t at =
        uint32_t(patch.top + at_most(r, patch.rows - 1)) * uint32_t(step.columns) + patch.column;
    const Pack<Bits, N> base = read_run<Bits, N>(step.base + int64_t(at) * int(sizeof(Bits)));
#pragma unroll
    for (int c = 0; c < N; ++c) {
      float& value = patch.values[r].values[c];
      value = merged(as_float(From::widen(base.values[c])), value, step.scale, operation);
    }
  }
}

template <class To, int N>
__device__ __forceinline__ void write_patch(const Merge& step, const Patch<N>& patch, uint32_t& faults) {
  constexpr int width = sizeof(typename To::Bits);
  int64_t address = step.dst + (patch.top * step.columns + patch.column) * width;
#pragma unroll
  for (int r = 0; r < kRows; ++r, address += step.columns * width) {
    if (r < patch.rows) write_weights<To>(address, patch.values[r], faults);
  }
}

template <int N>
__global__ void __launch_bounds__(kThreads, 2) merge(const __grid_constant__ Batch<MergeTask> batch) {
  uint32_t block, faults = 0;
  const MergeTask& task = batch.find(block);
  const Merge& step = task.step;
  const uint32_t down = task.across.divide(block), across = block - down * task.across.value;
  Patch<N> patch{};
  patch.top = int(down * kWarps + threadIdx.x / kWarp) * kRows;
  patch.column = int(across * kWarp + threadIdx.x % kWarp) * N;
  patch.rows = patch.column < int(step.columns) ? at_most(int(step.rows) - patch.top, kRows) : 0;
  multiply(step, patch);
  if (patch.rows <= 0) return;
  branch_on_format(step.from, [&](auto from) {
    // As a constant, the usual operation is compiled without the others.
    if (step.operation == Merge::add) return add_base<decltype(from)>(step, patch, Merge::add);
    add_base<decltype(from)>(step, patch, step.operation);
  });
  branch_on_format(step.to, [&](auto to) { write_patch<decltype(to)>(step, patch, faults); });
  report(task.faults, faults);
}

template <int N>
void add(const Task<Merge>& given, Launcher<MergeTask>& launcher) {
  const Merge& step = given.step;
  require(step.rows * at_least(step.columns, step.rank) < int64_t(1) << 30, "a box is too large for a GPU");
  const int64_t across = blocks_for(step.columns, kWarp * N), down = blocks_for(step.rows, kWarps * kRows);
  launcher.add(merge<N>, {step, given.faults, Divisor::of(across)}, across * down);
}

}  // namespace

void launch(const std::vector<Task<Merge>>& tasks, cudaStream_t stream) {
  Launcher<MergeTask> launcher(nullptr, stream);
  for (const Task<Merge>& task : tasks) {
    const bool is_wide = task.step.columns % kWideColumns == 0 && (task.step.base | task.step.a) % 16 == 0;
    is_wide ? add<kWideColumns>(task, launcher) : add<1>(task, launcher);
  }
  launcher.finish();
}

}  // namespace fastconv::cuda
