// The CUDA quantizer for schemes whose blocks hold their own scales. Part of quantize.cu.
//
// A thread fits one run, which it keeps in registers, with the arithmetic of one lane on a CPU. The fits meet
// in shared memory, where the first threads encode a block each. The bytes then leave as one coalesced run.
#pragma once

#include "cuda/quantize.cuh"
#include "schemes/ggml.h"

namespace fastconv::cuda {
namespace {

// Weights of any float format. The branch is the same for all threads, and spares a kernel for each format.
struct DeviceWeights {
  int64_t address;
  Element element;

  __host__ __device__ __forceinline__ float operator[](int index) const {
    if (element == Element::f32) return reinterpret_cast<const float*>(address)[index];
    const uint16_t bits = reinterpret_cast<const uint16_t*>(address)[index];
    return as_float(element == Element::bf16 ? BF16::widen(bits) : F16::widen(bits));
  }

  __device__ __forceinline__ DeviceWeights from(int64_t index) const {
    return {address + index * width_of(element), element};
  }
};

// Without the second bound the compiler spills part of a run, to fit one more block on a multiprocessor.
template <class S>
__global__ void __launch_bounds__(kThreads, 1) quantize_blocks(const __grid_constant__ Task<Quantize> task) {
  constexpr int block_weights = S::kCell.columns, block_bytes = S::kCell.bytes;
  constexpr int runs = block_weights / S::kRun, together = kThreads / runs;
  __shared__ ggml::Fit<float[kThreads]> fits;
  __shared__ uint8_t codes[together][block_weights + 4];  // The extra word spreads threads over the banks.
  __shared__ uint16_t encoded[together * block_bytes / 2];

  const Quantize& step = task.step;
  const int64_t first = int64_t(blockIdx.x) * together;
  const int count = int(at_most<int64_t>(together, step.rows - first)), thread = int(threadIdx.x);
  const DeviceWeights weights = DeviceWeights{step.src, step.element}.from(first * block_weights);
  uint32_t faults = 0;

  if (thread < count * runs) {
    float run[S::kRun];
    int32_t largest = 0;
#pragma unroll
    for (int i = 0; i < S::kRun; ++i) {
      run[i] = weights[thread * S::kRun + i];
      largest = at_least(magnitude(as_bits(run[i])), largest);
    }
    faults = ggml::fault_of(largest);
    const ggml::Fit<float> fit = S::fit(run);
    fits.scale[thread] = fit.scale;
    fits.offset[thread] = fit.offset;
    fits.factor[thread] = fit.factor;
    fits.origin[thread] = fit.origin;
  }
  __syncthreads();
  if (thread < count) {
    uint8_t* block = reinterpret_cast<uint8_t*>(encoded) + thread * block_bytes;
    faults |= S::encode(weights.from(thread * block_weights), fits, thread * runs, codes[thread], block);
  }
  __syncthreads();
  for (int i = thread; i < count * block_bytes / 2; i += kThreads)
    write(step.values + first * block_bytes + 2 * i, load<uint16_t>(encoded + i));
  report(task.faults, faults);
}

template <class S>
void launch_quantize(InBlocks, const Quantize& step, uint32_t* faults, cudaStream_t stream) {
  require(step.values % 2 == 0, "blocks must begin at an even address on a GPU");
  const int64_t runs = step.rows * S::kCell.columns / S::kRun;
  start(quantize_blocks<S>, {step, faults}, blocks_for(runs, kThreads), stream);
}

}  // namespace
}  // namespace fastconv::cuda
