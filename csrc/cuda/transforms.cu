// CUDA kernels for the steps in transform.h, whose arithmetic they share with the CPU.
//
// Operands are aligned to their elements. Quantizers load 8 weights at a time where the addresses allow.
// Small units are reduced within a warp and read once; a large unit has a block to itself and is read twice,
// the second time from cache.
#include "cuda/access.cuh"
#include "cuda/kernels.h"

namespace fastconv::cuda {
namespace {

constexpr int kWarp = 32, kRun = 8;

template <class Step>
struct Task {
  Step step;
  uint32_t* faults;
};

template <class T, int N>
__device__ __forceinline__ Pack<T, N> read_run(int64_t address) {
  if constexpr (sizeof(T) * N <= 16) {
    return read<Pack<T, N>>(address);
  } else {
    using Half = Pack<T, N / 2>;
    return bit_cast<Pack<T, N>>(Pack<Half, 2>{{read<Half>(address), read<Half>(address + sizeof(Half))}});
  }
}

template <class Q, int N>
__device__ __forceinline__ uint32_t largest_of(const Pack<typename Q::Bits, N>& run, float offset,
                                               uint32_t largest) {
#pragma unroll
  for (int i = 0; i < N; ++i) largest = at_least(uint32_t(Q::size(run.values[i], offset)), largest);
  return largest;
}

// The largest value among each group of `lanes` neighbouring threads.
__device__ __forceinline__ uint32_t largest_among(uint32_t value, int lanes) {
  for (int distance = lanes / 2; distance; distance /= 2)
    value = at_least(value, __shfl_xor_sync(0xFFFFFFFF, value, distance));
  return value;
}

template <class Q, int N>
__device__ __forceinline__ void write_codes(int64_t address, const Pack<typename Q::Bits, N>& run,
                                            float factor, float offset) {
  constexpr int per_byte = 8 / Q::kValueBits;
  Pack<uint8_t, N / per_byte> bytes;
#pragma unroll
  for (int i = 0; i < N / per_byte; ++i) {
    uint32_t code = Q::encode(Q::weight(run.values[i * per_byte], offset), factor);
    if constexpr (per_byte == 2)
      code = Q::pair(code, Q::encode(Q::weight(run.values[2 * i + 1], offset), factor));
    bytes.values[i] = uint8_t(code);
  }
  write(address, bytes);
}

template <class Q>
__global__ void __launch_bounds__(kThreads) quantize_small(const __grid_constant__ Task<Quantize> task) {
  using Bits = typename Q::Bits;
  constexpr int lanes = Q::kFixedColumns / kRun;
  const Quantize& step = task.step;
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x, unit = thread / lanes;
  Pack<Bits, kRun> run = {};
  if (unit < step.rows) run = read_run<Bits, kRun>(step.src + thread * int64_t(sizeof run));
  uint32_t faults = 0;
  const Scaling scaling = Q::scaling_of(largest_among(largest_of<Q>(run, 0, 0), lanes), faults);
  if (unit >= step.rows) return;
  if (thread % lanes == 0) Q::store_scale(step.scales, unit, scaling.scale);
  write_codes<Q>(step.values + thread * (kRun / 2), run, scaling.factor, 0);
  report(task.faults, faults);
}

template <class Q, int N>
__global__ void __launch_bounds__(kThreads) quantize_large(const __grid_constant__ Task<Quantize> task) {
  using Bits = typename Q::Bits;
  constexpr bool square = Q::kUnitRows > 1;
  constexpr int edge = Q::kUnitRows;
  __shared__ uint32_t partial[kThreads / kWarp];
  const Quantize& step = task.step;
  const int64_t across = square ? step.columns / edge : 1, kept = step.keep_end - step.keep_begin;
  const int64_t top = blockIdx.x / across * edge, left = blockIdx.x % across * edge;
  // Where element `i` of the unit lies, in a matrix of the given width.
  const auto position = [&](int64_t i, int64_t width) {
    return square ? (top + i / edge) * width + left + i % edge : top * width + i;
  };

  uint32_t largest = 0, faults = 0;
#pragma unroll 4
  for (int64_t i = threadIdx.x * N; i < (square ? edge * edge : step.columns); i += kThreads * N) {
    largest = largest_of<Q>(read_run<Bits, N>(step.src + position(i, step.columns) * int64_t(sizeof(Bits))),
                            step.offset, largest);
  }
  largest = largest_among(largest, kWarp);
  if (threadIdx.x % kWarp == 0) partial[threadIdx.x / kWarp] = largest;
  __syncthreads();
  for (const uint32_t value : partial) largest = at_least(value, largest);
  const Scaling scaling = Q::scaling_of(largest, faults);
  if (threadIdx.x == 0) {
    Q::store_scale(step.scales, blockIdx.x, scaling.scale);
    report(task.faults, faults);
  }
  for (int64_t i = threadIdx.x * N; i < (square ? edge * edge : kept); i += kThreads * N) {
    const auto run =
        read_run<Bits, N>(step.src + (position(i, step.columns) + step.keep_begin) * int64_t(sizeof(Bits)));
    write_codes<Q>(step.values + position(i, kept), run, scaling.factor, step.offset);
  }
}

// A block takes a stretch of one row.
template <class To>
__global__ void __launch_bounds__(kThreads) dequantize(const __grid_constant__ Task<Dequantize> task) {
  const Dequantize& step = task.step;
  const uint32_t across = uint32_t((step.columns + kThreads * kRun - 1) / (kThreads * kRun));
  const int64_t row = blockIdx.x / across, first = step.first_column + row * step.flat_pitch;
  const int64_t scales = step.scales + 4 * ((step.first_row + row) / step.block_rows * step.scale_pitch +
                                            first / step.block_columns);
  const uint32_t phase = uint32_t(first % step.block_columns), shift = codes_per_byte(step.code) - 1;
  uint32_t faults = 0;
#pragma unroll 4
  for (int i = 0; i < kRun; ++i) {
    const uint32_t column = (blockIdx.x % across * kRun + i) * kThreads + threadIdx.x;
    if (column >= step.columns) break;
    const int64_t at = row * step.columns + column;
    const float scale = read<float>(scales + 4 * int64_t((phase + column) / uint32_t(step.block_columns)));
    const float value = decoded(step.code, read<uint8_t>(step.codes + (at >> shift)), column, scale,
                                reinterpret_cast<const float*>(step.table), step.offset);
    write(step.dst + at * int64_t(sizeof(typename To::Bits)), narrowed<To>(value, faults));
  }
  report(task.faults, faults);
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
    const In base = read<In>(step.base + at * int64_t(sizeof(In)));
    write(step.dst + at * int64_t(sizeof(typename To::Bits)),
          merged<From, To>(base, products[r], step.scale, faults));
  }
  report(task.faults, faults);
}

}  // namespace

void launch(const Quantize& step, uint32_t* faults, cudaStream_t stream) {
  const bool by_runs = step.src % 16 == 0 &&
                       step.values % (shape_of(step.scheme).value_bits * kRun / 8) == 0 &&
                       (step.columns | step.keep_begin | step.keep_end) % kRun == 0;
  with_quantizer(step, [&](auto quantizer) {
    using Q = decltype(quantizer);
    if constexpr (Q::kValueBits == 4) {
      require(by_runs, "4-bit quantization needs aligned buffers on a GPU");
      start(quantize_small<Q>, {step, faults}, blocks_for(step.rows * step.columns, kThreads * kRun), stream);
    } else {
      const int64_t units =
          Q::kUnitRows > 1 ? step.rows * step.columns / (Q::kUnitRows * Q::kUnitRows) : step.rows;
      start(by_runs ? quantize_large<Q, kRun> : quantize_large<Q, 1>, {step, faults}, units, stream);
    }
  });
}

void launch(const Dequantize& step, uint32_t* faults, cudaStream_t stream) {
  with_format(step.to, [&](auto to) {
    start(dequantize<decltype(to)>, {step, faults}, step.rows * blocks_for(step.columns, kThreads * kRun),
          stream);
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
