// CUDA kernels for the steps in transform.h, whose arithmetic they share with the CPU.
//
// Operands are aligned to their elements.
#define FASTCONV_GPU

#include "cuda/blocks.cuh"
#include "cuda/kernels.h"
#include "cuda/quantize.cuh"
#include "schemes/all.h"

namespace fastconv::cuda {
namespace {

template <class C>
__device__ __forceinline__ void decode_if(bool chosen, const Dequantize& step, int64_t row, int64_t column,
                                          float& value) {
  if constexpr (std::is_same_v<typename C::Kind, InFields>) {
    if (chosen) value = value_at<C>(step, row, column);
  }
}

// All threads take the same branch, so one kernel serves every code.
template <class... Members>
__device__ __forceinline__ float decode(List<Members...>, const Dequantize& step, int64_t row,
                                        int64_t column) {
  float value = 0;
  int position = 0;
  (decode_if<Members>(position++ == step.code.index, step, row, column, value), ...);
  return value;
}

// A block takes a stretch of one row.
template <class To>
__global__ void __launch_bounds__(kThreads) dequantize(const __grid_constant__ Task<Dequantize> task) {
  const Dequantize& step = task.step;
  const uint32_t across = uint32_t(divided_up(step.columns, kThreads * kRun));
  const int64_t row = blockIdx.x / across;
  const RowScales scales = scales_of_row(step, row);
  uint32_t faults = 0;
#pragma unroll 1
  for (int i = 0; i < kRun; ++i) {
    const uint32_t column = (blockIdx.x % across * kRun + i) * kThreads + threadIdx.x;
    if (column >= step.columns) break;
    float weight = decode(Codes{}, step, row, column);
    if (step.scales) {
      const int64_t block = scales.first + (uint32_t(scales.before) + column) / uint32_t(step.block.columns);
      const float zero = step.zeros ? read<float>(step.zeros + 4 * block) : step.formula.zero;
      weight = step.formula.weight(weight, zero, read<float>(step.scales + 4 * block));
    }
    const int64_t at = row * step.columns + column;
    write(step.dst + at * int64_t(sizeof(typename To::Bits)), narrowed<To>(weight, faults));
  }
  report(task.faults, faults);
}

template <class C>
void launch_dequantize(InFields, const Dequantize& step, uint32_t* faults, cudaStream_t stream) {
  const int64_t blocks = step.rows * blocks_for(step.columns, kThreads * kRun);
  with_format(step.to, [&](auto to) { start(dequantize<decltype(to)>, {step, faults}, blocks, stream); });
}

// A thread takes one column of kRun rows. It loads each element of a once, and those of b are broadcasts.
template <class From, class To>
__global__ void __launch_bounds__(kThreads) merge(const __grid_constant__ Task<Merge> task) {
  using In = typename From::Bits;
  const Merge& step = task.step;
  const uint32_t across = uint32_t((step.columns + kThreads - 1) / kThreads);
  const int64_t top = int64_t(blockIdx.x / across) * kRun,
                column = int64_t(blockIdx.x % across) * kThreads + threadIdx.x;
  if (column >= step.columns) return;
  float products[kRun] = {};
  for (int64_t k = 0; k < step.rank; ++k) {
    const float a = read<float>(step.a + 4 * (k * step.columns + column));
#pragma unroll
    for (int r = 0; r < kRun; ++r) {
      products[r] =
          fmaf(read<float>(step.b + 4 * (at_most(top + r, step.rows - 1) * step.rank + k)), a, products[r]);
    }
  }
  uint32_t faults = 0;
#pragma unroll
  for (int r = 0; r < kRun; ++r) {
    if (top + r >= step.rows) continue;
    const int64_t at = (top + r) * step.columns + column;
    const float base = as_float(From::widen(read<In>(step.base + at * int64_t(sizeof(In)))));
    write(step.dst + at * int64_t(sizeof(typename To::Bits)),
          narrowed<To>(merged(base, products[r], step.scale, step.operation), faults));
  }
  report(task.faults, faults);
}

}  // namespace

void launch(const Quantize& step, uint32_t* faults, cudaStream_t stream) {
  with_member(Schemes{}, step.scheme.index, [&](auto scheme) {
    using S = decltype(scheme);
    launch_quantize<S>(typename S::Kind{}, step, faults, stream);
  });
}

void launch(const Dequantize& step, uint32_t* faults, cudaStream_t stream) {
  with_member(Codes{}, step.code.index, [&](auto code) {
    using C = decltype(code);
    launch_dequantize<C>(typename C::Kind{}, step, faults, stream);
  });
}

void launch(const Merge& step, uint32_t* faults, cudaStream_t stream) {
  const int64_t blocks = blocks_for(step.rows, kRun) * blocks_for(step.columns, kThreads);
  with_format(step.from, [&](auto from) {
    with_format(step.to,
                [&](auto to) { start(merge<decltype(from), decltype(to)>, {step, faults}, blocks, stream); });
  });
}

}  // namespace fastconv::cuda
