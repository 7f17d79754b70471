// Memory access and index arithmetic shared by the kernels.
#pragma once

#include <type_traits>

#include "core/copy.h"
#include "cuda/runtime.h"

namespace fastconv::cuda {

constexpr int kThreads = 256, kWarp = 32;

// N elements that move as one load or store.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T values[N];
};

// The built-in type of a given size, which the compiler moves with one instruction.
template <int Bytes>
using Word = std::conditional_t<
    Bytes == 16, uint4,
    std::conditional_t<
        Bytes == 8, uint2,
        std::conditional_t<Bytes == 4, uint32_t, std::conditional_t<Bytes == 2, uint16_t, uint8_t>>>>;

// Aligned accesses to global memory. Reads use the read-only path: no kernel writes to its source.
template <class T>
__device__ __forceinline__ T read(int64_t address) {
  return bit_cast<T>(__ldg(reinterpret_cast<const Word<sizeof(T)>*>(address)));
}

template <class T>
__device__ __forceinline__ void write(int64_t address, T value) {
  __stwb(reinterpret_cast<Word<sizeof(T)>*>(address), bit_cast<Word<sizeof(T)>>(value));
}

template <class T, int N>
__device__ __forceinline__ Pack<T, N> read_run(int64_t address) {
  if constexpr (sizeof(T) * N <= 16) {
    return read<Pack<T, N>>(address);
  } else {
    using Half = Pack<T, N / 2>;
    const Pack<Half, 2> halves{{read_run<T, N / 2>(address), read_run<T, N / 2>(address + sizeof(Half))}};
    return bit_cast<Pack<T, N>>(halves);
  }
}

template <class T, int N>
__device__ __forceinline__ void write_run(int64_t address, const Pack<T, N>& run) {
  if constexpr (sizeof(T) * N <= 16) {
    write(address, run);
  } else {
    using Half = Pack<T, N / 2>;
    const auto halves = bit_cast<Pack<Half, 2>>(run);
    write_run(address, halves.values[0]);
    write_run(address + sizeof(Half), halves.values[1]);
  }
}

template <class Op, int N>
__device__ __forceinline__ Pack<typename Op::Out, N> apply(const Pack<typename Op::In, N>& in,
                                                           uint32_t& overflow) {
  Pack<typename Op::Out, N> out;
#pragma unroll
  for (int i = 0; i < N; ++i) out.values[i] = Op::apply(in.values[i], overflow);
  return out;
}

__device__ __forceinline__ void report(uint32_t* faults, uint32_t found) {
  if (found && faults) atomicOr(faults, found);
}

inline int64_t blocks_for(int64_t count, int64_t per_block) { return (count + per_block - 1) / per_block; }

template <class Argument>
void start(void (*kernel)(Argument), const Argument& argument, int64_t blocks, cudaStream_t stream) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, argument), "launching a kernel");
}

// Division of numbers below 2^31 by a multiplication and a shift; a GPU has no integer divider.
struct Divisor {
  uint32_t value, multiplier, shift;

  static Divisor of(int64_t value) {
    uint32_t shift = 0;
    while ((int64_t(1) << shift) < value) ++shift;
    return {uint32_t(value), uint32_t((((uint64_t(1) << shift) - value) << 32) / value + 1), shift};
  }

  __device__ __forceinline__ uint32_t divide(uint32_t number) const {
    return (__umulhi(number, multiplier) + number) >> shift;
  }
};

// Turns a flat index below 2^31 into 64-bit byte offsets on both sides.
struct Indexer {
  struct Step {
    Divisor count;
    int64_t src, dst;
  };
  int rank;
  Step steps[kMaxAxes];  // Innermost first.

  void add(const Axis& axis) { steps[rank++] = {Divisor::of(axis.count), axis.src, axis.dst}; }

  __device__ __forceinline__ Offsets operator()(uint32_t index) const {
    Offsets offsets{0, 0};
    for (int a = 0; a < rank; ++a) {
      const uint32_t rest = steps[a].count.divide(index), step = index - rest * steps[a].count.value;
      offsets.src += step * steps[a].src;
      offsets.dst += step * steps[a].dst;
      index = rest;
    }
    return offsets;
  }
};

}  // namespace fastconv::cuda
