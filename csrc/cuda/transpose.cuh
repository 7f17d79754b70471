// Transposing copy: dst[c][r] = convert(src[r][c]), where rows and columns may each span several axes.
//
// A direct copy would scatter every warp's reads or its writes, so each block stages a square tile in shared
// memory, and both sides touch runs of up to 256 bytes. Tile rows are padded by one word, which spreads a
// column over the banks. Row and column addresses are worked out once per block.
#pragma once

#include "cuda/batch.cuh"

namespace fastconv::cuda {

struct TransposeTask {
  int64_t src, dst;
  uint32_t row_count, column_count;
  Divisor across, down;  // Tiles per matrix.
  Indexer rows, columns, batch;
};

template <class T>
constexpr int kTileEdge = sizeof(T) <= 2 ? 128 : 256 / sizeof(T);

// Loads are of Load elements and stores of Store. The extents and addresses must be multiples of those.
template <class Op, int Load, int Store>
__global__ void __launch_bounds__(kThreads) transpose(const __grid_constant__ Batch<TransposeTask> batch) {
  using In = typename Op::In;
  using Out = typename Op::Out;
  constexpr int edge = kTileEdge<In>;
  constexpr int word = sizeof(In) < 4 ? 4 / sizeof(In) : 1;  // In elements.
  constexpr int piece = Load < word ? Load : word;
  using Loaded = Pack<Pack<In, piece>, Load / piece>;
  __shared__ Pack<In, piece> tile[edge][(edge + word) / piece];
  __shared__ int64_t sources[edge], targets[edge];

  uint32_t block;
  const TransposeTask& task = batch.find(block);
  const uint32_t strip = task.across.divide(block), matrix = task.down.divide(strip);
  const uint32_t column = (block - strip * task.across.value) * edge,
                 row = (strip - matrix * task.down.value) * edge;
  const uint32_t rows = task.row_count - row, columns = task.column_count - column;  // May exceed the edge.

  static_assert(2 * edge <= kThreads);
  if (threadIdx.x < 2 * edge) {
    const Offsets base = task.batch(matrix);
    const uint32_t i = threadIdx.x % edge;
    if (threadIdx.x < edge) {
      sources[i] = task.src + base.src + task.rows(row + i).src + int64_t(column) * sizeof(In);
    } else {
      targets[i] = task.dst + base.dst + task.columns(column + i).dst + int64_t(row) * sizeof(Out);
    }
  }
  __syncthreads();

  constexpr int loads_across = edge / Load, rows_at_once = kThreads / loads_across,
                passes = edge / rows_at_once;
  constexpr int in_flight = passes < 8 ? passes : 8;
  const uint32_t c = threadIdx.x % loads_across * Load;
#pragma unroll 1
  for (int pass = 0; pass < passes; pass += in_flight) {
    const uint32_t first = pass * rows_at_once + threadIdx.x / loads_across;
    Loaded loaded[in_flight] = {};
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      const uint32_t r = first + i * rows_at_once;
      if (r < rows && c < columns) loaded[i] = read<Loaded>(sources[r] + c * sizeof(In));
    }
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
#pragma unroll
      for (int j = 0; j < Load / piece; ++j)
        tile[first + i * rows_at_once][c / piece + j] = loaded[i].values[j];
    }
  }
  __syncthreads();

  // A warp stores runs of at most 8 packs, from several columns: a longer run would revisit the same banks.
  constexpr int packs = edge / Store, run = Store == 1 ? 32 : (packs < 8 ? packs : 8);
  uint32_t overflow = 0;
#pragma unroll 4
  for (uint32_t unit = threadIdx.x; unit < edge * packs; unit += kThreads) {
    const uint32_t warp = unit / 32, lane = unit % 32;
    const uint32_t r = (warp % (packs / run) * run + lane % run) * Store;
    const uint32_t out = warp / (packs / run) * (32 / run) + lane / run;
    if (r >= rows || out >= columns) continue;
    Pack<In, Store> values;
#pragma unroll
    for (int i = 0; i < Store; ++i) values.values[i] = tile[r + i][out / piece].values[out % piece];
    write(targets[out] + r * sizeof(Out), apply<Op>(values, overflow));
  }
  report(batch.faults, overflow);
}

}  // namespace fastconv::cuda
