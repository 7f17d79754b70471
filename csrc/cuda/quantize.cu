// The CUDA quantizers, whose arithmetic is the CPU's, from schemes/.
//
// Operands are aligned to their elements.
#define FASTCONV_GPU

#include "cuda/blocks.cuh"
#include "cuda/kernels.h"
#include "cuda/quantize.cuh"
#include "schemes/all.h"

namespace fastconv::cuda {

void launch(const Quantize& step, uint32_t* faults, cudaStream_t stream) {
  with_member(Schemes{}, step.scheme.index, [&](auto scheme) {
    using S = decltype(scheme);
    launch_quantize<S>(typename S::Kind{}, step, faults, stream);
  });
}

}  // namespace fastconv::cuda
