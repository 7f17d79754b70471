// Gathering copy: each thread finds the addresses of a few units from their flat index, and moves them.
//
// Serves every copy that is not a transpose. Consecutive threads take consecutive units of the destination,
// so dense rows are coalesced on both sides. A unit is 16 bytes where alignment allows. Each thread issues
// all its loads before its first store, to keep enough bytes in flight.
#pragma once

#include "cuda/batch.cuh"

namespace fastconv::cuda {

constexpr int kUnitsPerThread = 4;

struct GatherTask {
  int64_t src, dst;
  uint32_t units;
  Indexer indexer;
};

// A unit is N elements. Unless `Aligned`, it is one element at any address, moved byte by byte.
template <class Op, int N, bool Aligned>
__global__ void __launch_bounds__(kThreads) gather(const __grid_constant__ Batch<GatherTask> batch) {
  using In = Pack<typename Op::In, N>;
  uint32_t block;
  const GatherTask& task = batch.find(block);
  const uint32_t first = block * (kThreads * kUnitsPerThread) + threadIdx.x;

  In values[kUnitsPerThread] = {};
  int64_t targets[kUnitsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kUnitsPerThread; ++i) {
    if (first + i * kThreads >= task.units) continue;
    const Offsets offsets = task.indexer(first + i * kThreads);
    targets[i] = task.dst + offsets.dst;
    if constexpr (Aligned) {
      values[i] = read<In>(task.src + offsets.src);
    } else {
      values[i] = load<In>(reinterpret_cast<const char*>(task.src + offsets.src));
    }
  }
  uint32_t overflow = 0;
#pragma unroll
  for (int i = 0; i < kUnitsPerThread; ++i) {
    if (first + i * kThreads >= task.units) continue;
    if constexpr (Aligned) {
      write(targets[i], apply<Op>(values[i], overflow));
    } else {
      store(reinterpret_cast<char*>(targets[i]), apply<Op>(values[i], overflow));
    }
  }
  report(batch.faults, overflow);
}

}  // namespace fastconv::cuda
