// Rounding computed weights to the format of their result, and storing them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/transform.h"
#include "cuda/access.cuh"

namespace fastconv::cuda {

// Calls `use` with the format of a float element. All threads take the same branch, which spares a kernel for
// each format. Give it much to do: the compiler issues every arm of a short branch.
template <class Use>
__device__ __forceinline__ void branch_on_format(Element element, Use use) {
  if (element == Element::bf16) {
    use(BF16{});
  } else if (element == Element::f16) {
    use(F16{});
  } else {
    use(F32{});
  }
}

// Rounds two weights that are neither too large nor NaN, with one instruction.
__device__ __forceinline__ uint32_t narrow_pair(BF16, float first, float second) {
  return bit_cast<uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(first, second)));
}

__device__ __forceinline__ uint32_t narrow_pair(F16, float first, float second) {
  return bit_cast<uint32_t>(__half2_raw(__floats2half2_rn(first, second)));
}

template <class To, int N>
__device__ __forceinline__ void write_ordinary(int64_t address, const Pack<float, N>& weights) {
  if constexpr (std::is_same_v<To, F32>) {
    write_run(address, weights);
  } else {
    Pack<uint32_t, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i)
      pairs.values[i] = narrow_pair(To{}, weights.values[2 * i], weights.values[2 * i + 1]);
    write_run(address, pairs);
  }
}

// `address` need only be aligned to an element.
template <class To, int N>
__device__ __forceinline__ void write_weights(int64_t address, const Pack<float, N>& weights,
                                              uint32_t& faults) {
  constexpr int width = sizeof(typename To::Bits);
  if constexpr (N > 1) {
    constexpr int alignment = N * width < 16 ? N * width : 16;
    int32_t largest = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) largest = at_least(magnitude(as_bits(weights.values[i])), largest);
    if (largest < To::kOverflow && (address & (alignment - 1)) == 0)
      return write_ordinary<To>(address, weights);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) write(address + i * width, narrowed<To>(weights.values[i], faults));
}

}  // namespace fastconv::cuda
