// Dequantizing: a kernel for each code, made from the code's own arithmetic in schemes/.
//
// A thread takes runs of 8 neighbouring weights, so a run costs one load of codes, one search for its scale
// and one store. Ragged shapes take runs of one weight. A new code needs nothing here, and a new kind of code
// needs its `weights_of`.
#define FASTCONV_GPU

#include <algorithm>

#include "cuda/batch.cuh"
#include "cuda/kernels.h"
#include "cuda/narrow.cuh"
#include "schemes/all.h"

namespace fastconv::cuda {
namespace {

constexpr int kWideRun = 8, kLongestRun = 16, kRunsPerThread = 4;

struct DequantizeTask {
  Dequantize step;
  uint32_t* faults;
  uint32_t runs;
  Divisor columns, block_rows, block_columns;
};

// `index` counts weights from the start of the box, and is a multiple of N.
template <class C, int N>
__device__ __forceinline__ Pack<float, N> values_at(const Dequantize& step, uint32_t index, uint32_t row,
                                                    uint32_t column) {
  constexpr int cell_rows = C::kCell.rows, cell_columns = C::kCell.columns;
  constexpr uint32_t mask = (1 << C::kBits) - 1;
  const float* table = reinterpret_cast<const float*>(step.table);
  Pack<float, N> run;
  if constexpr (N == 1) {
    run.values[0] = value_at<C>(step, row, column);
  } else if constexpr (cell_rows > 1) {
    const auto words =
        read_run<uint32_t, N>(step.codes + 4 * int64_t(row / cell_rows * uint32_t(step.columns) + column));
    const int shift = C::place(int(row % cell_rows)) * C::kBits;
#pragma unroll
    for (int i = 0; i < N; ++i)
      run.values[i] = C::value((words.values[i] + C::kAdded) >> shift & mask, table);
  } else {
    const auto words = read_run<uint32_t, N * C::kBits / 32>(step.codes + index / (8 / C::kBits));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int bit = (i / cell_columns * cell_columns + C::place(i % cell_columns)) * C::kBits;
      run.values[i] = C::value((words.values[bit / 32] + C::kAdded) >> bit % 32 & mask, table);
    }
  }
  return run;
}

// The place of a weight's scale among all, as `scales_of_row` finds it.
__device__ __forceinline__ uint32_t scale_at(const DequantizeTask& task, uint32_t row, uint32_t column) {
  const Dequantize& step = task.step;
  const uint32_t across =
      task.block_columns.divide(uint32_t(step.before.columns) + row * uint32_t(step.run_on) + column);
  uint32_t down = task.block_rows.divide(uint32_t(step.before.rows) + row);
  if (step.groups) down = read<uint32_t>(step.groups + 4 * int64_t(row));
  // Blocks that run on have one row of scales. And groups come from a file, which may have changed.
  return at_most(down, uint32_t(step.grid.rows) - 1) * uint32_t(step.grid.columns) + across;
}

template <int N>
__device__ __forceinline__ Pack<float, N> repeated(float value) {
  Pack<float, N> run;
#pragma unroll
  for (int i = 0; i < N; ++i) run.values[i] = value;
  return run;
}

// As a constant, `Divides` leaves the other operation out.
template <bool Divides, int N>
__device__ __forceinline__ void apply_formula(const Formula& given, Pack<float, N>& run,
                                              const Pack<float, N>& zeros, const Pack<float, N>& scales) {
  const Formula formula{given.zero, Divides, given.factor, given.offset};
#pragma unroll
  for (int i = 0; i < N; ++i)
    run.values[i] = formula.weight(run.values[i], zeros.values[i], scales.values[i]);
}

template <int N>
__device__ __forceinline__ void scale_run(const Formula& formula, Pack<float, N>& run,
                                          const Pack<float, N>& zeros, const Pack<float, N>& scales) {
  formula.divides ? apply_formula<true>(formula, run, zeros, scales)
                  : apply_formula<false>(formula, run, zeros, scales);
}

template <class C, int N>
__device__ __forceinline__ Pack<float, N> weights_of(InFields, const DequantizeTask& task, uint32_t index) {
  const Dequantize& step = task.step;
  const uint32_t row = task.columns.divide(index), column = index - row * task.columns.value;
  Pack<float, N> run = values_at<C, N>(step, index, row, column);
  if (!step.scales) return run;
  const int64_t offset = 4 * int64_t(scale_at(task, row, column));
  if (N > 1 && task.block_columns.value == 1) {
    const auto zeros = step.zeros ? read_run<float, N>(step.zeros + offset) : repeated<N>(step.formula.zero);
    scale_run(step.formula, run, zeros, read_run<float, N>(step.scales + offset));
  } else {
    const float zero = step.zeros ? read<float>(step.zeros + offset) : step.formula.zero;
    scale_run(step.formula, run, repeated<N>(zero), repeated<N>(read<float>(step.scales + offset)));
  }
  return run;
}

// Whether a run lies in one row, and has either one scale or a scale for each weight.
bool fits_runs(const Dequantize& step) {
  if (step.columns % kWideRun || step.codes % 16) return false;
  if (!step.scales) return true;
  if (step.block.columns == 1) return step.run_on == 0 && (step.scales | step.zeros) % 16 == 0;
  return (step.block.columns | step.before.columns | step.run_on) % kWideRun == 0;
}

// The weights of a run share their stretch, so the compiler works its scale out once. That takes so long that
// these runs are longer.
template <class C, int N>
__device__ __forceinline__ Pack<float, N> weights_of(InBlocks, const DequantizeTask& task, uint32_t index) {
  constexpr uint32_t block_weights = C::kCell.columns, block_bytes = C::kCell.bytes;
  static_assert(C::kStretch % N == 0);
  const uint8_t* block =
      reinterpret_cast<const uint8_t*>(task.step.codes) + index / block_weights * block_bytes;
  const int stretch = int(index % block_weights / C::kStretch), first = int(index % C::kStretch);
  Pack<float, N> run;
#pragma unroll
  for (int i = 0; i < N; ++i) run.values[i] = C::weight(block, stretch, first + i);
  return run;
}

template <class C, int N>
__global__ void __launch_bounds__(kThreads) dequantize(const __grid_constant__ Batch<DequantizeTask> batch) {
  uint32_t block, faults = 0;
  const DequantizeTask& task = batch.find(block);
  const uint32_t first = block * (kThreads * kRunsPerThread) + threadIdx.x;
  const uint32_t end = at_most(first + kThreads * kRunsPerThread, task.runs);
#pragma unroll 1
  for (uint32_t run = first; run < end; run += kThreads) {
    const Pack<float, N> weights = weights_of<C, N>(typename C::Kind{}, task, run * N);
    branch_on_format(task.step.to, [&](auto to) {
      using To = decltype(to);
      write_weights<To>(task.step.dst + int64_t(run) * (N * int(sizeof(typename To::Bits))), weights, faults);
    });
  }
  report(task.faults, faults);
}

template <class C, int N>
void add(const Task<Dequantize>& given, Launcher<DequantizeTask>& launcher) {
  const Dequantize& step = given.step;
  require(step.rows * at_least(step.columns, step.run_on) < int64_t(1) << 30, "a box is too large for a GPU");
  const DequantizeTask task{step,
                            given.faults,
                            uint32_t(step.rows * step.columns / N),
                            Divisor::of(step.columns),
                            Divisor::of(step.block.rows),
                            Divisor::of(step.block.columns)};
  launcher.add(dequantize<C, N>, task, blocks_for(task.runs, kThreads * kRunsPerThread));
}

}  // namespace

void launch(const std::vector<Task<Dequantize>>& tasks, cudaStream_t stream) {
  Launcher<DequantizeTask> launcher(nullptr, stream);
  for (const Task<Dequantize>& task : tasks) {
    with_member(Codes{}, task.step.code.index, [&](auto code) {
      using C = decltype(code);
      if constexpr (std::is_same_v<typename C::Kind, InFields>) {
        fits_runs(task.step) ? add<C, kWideRun>(task, launcher) : add<C, 1>(task, launcher);
      } else {
        add<C, std::min(kLongestRun, C::kStretch)>(task, launcher);
      }
    });
  }
  launcher.finish();
}

}  // namespace fastconv::cuda
