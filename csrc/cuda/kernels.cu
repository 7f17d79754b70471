// Picks the widest kernel that each copy's alignment allows, and batches copies that share a kernel.
//
// The caller has checked bounds and that the buffers do not overlap. Results match the CPU's bit for bit.
#include <algorithm>

#include "cuda/gather.cuh"
#include "cuda/kernels.h"
#include "cuda/transpose.cuh"

namespace fastconv::cuda {
namespace {

// Indices within a task are 32-bit; larger copies become several tasks.
constexpr int64_t kTaskElements = int64_t(1) << 30;

// Whether every address that `axes` reach from `start` on one side is a multiple of `bytes`.
bool aligned(int64_t start, const Axis* axes, int rank, int64_t Axis::* side, int64_t bytes) {
  for (int a = 0; a < rank; ++a) start |= axes[a].*side;
  return start % bytes == 0;
}

// Whether the copy can move in aligned units of `n` neighbouring elements.
bool moves_by(const Copy& copy, int n) {
  if (n > 1 && (!has_dense_rows(copy) || copy.axes[copy.rank - 1].count % n)) return false;
  const int outer = copy.rank - (n > 1);
  return aligned(copy.src, copy.axes, outer, &Axis::src, n * width_of(copy.from)) &&
         aligned(copy.dst, copy.axes, outer, &Axis::dst, n * width_of(copy.to));
}

GatherTask gather_task(const Copy& copy, int n) {
  GatherTask task{copy.src, copy.dst, uint32_t(element_count(copy) / n), {}};
  const Axis& inner = copy.axes[copy.rank - 1];
  task.indexer.add({inner.count / n, inner.src * n, inner.dst * n});
  for (int a = copy.rank - 2; a >= 0; --a) task.indexer.add(copy.axes[a]);
  return task;
}

template <class Op>
void add_gather(const Copy& copy, Launcher<GatherTask>& launcher) {
  constexpr int in = sizeof(typename Op::In), out = sizeof(typename Op::Out),
                widest = 16 / (in > out ? in : out);
  const auto add = [&](Launcher<GatherTask>::Kernel kernel, int n) {
    const GatherTask task = gather_task(copy, n);
    launcher.add(kernel, task, blocks_for(task.units, kThreads * kUnitsPerThread));
  };
  if constexpr (Op::kCasts) {
    if (moves_by(copy, widest)) return add(gather<Op, widest, true>, widest);
  } else {
    if (moves_by(copy, widest)) return add(gather<Keep<uint32_t>, 4, true>, widest);
    if (in < 8 && moves_by(copy, 8 / in)) return add(gather<Keep<uint64_t>, 1, true>, 8 / in);
    if (in < 4 && moves_by(copy, 4 / in)) return add(gather<Keep<uint32_t>, 1, true>, 4 / in);
  }
  constexpr bool is_byte = in == 1;  // And so is always aligned.
  add(moves_by(copy, 1) ? gather<Op, 1, true> : gather<Op, 1, is_byte>, 1);
}

Indexer indexer_of(const Transpose::Group& group) {
  Indexer indexer{};
  for (int a = 0; a < group.rank; ++a) indexer.add(group.axes[a]);
  return indexer;
}

template <class Op>
void add_transpose(const Transpose& copy, Launcher<TransposeTask>& launcher) {
  constexpr int edge = kTileEdge<typename Op::In>;
  constexpr int loads = 16 / sizeof(typename Op::In),
                stores = 16 / std::max(sizeof(typename Op::In), sizeof(typename Op::Out));
  const auto side_aligned = [&](int64_t start, const Transpose::Group& group, int64_t Axis::* side) {
    return aligned(start, group.axes, group.rank, side, 16) &&
           aligned(0, copy.batch.axes, copy.batch.rank, side, 16);
  };
  const bool wide = copy.columns.count % loads == 0 && copy.rows.count % stores == 0 &&
                    side_aligned(copy.src, copy.rows, &Axis::src) &&
                    side_aligned(copy.dst, copy.columns, &Axis::dst);
  const int64_t across = blocks_for(copy.columns.count, edge), down = blocks_for(copy.rows.count, edge);
  const TransposeTask task{copy.src,
                           copy.dst,
                           uint32_t(copy.rows.count),
                           uint32_t(copy.columns.count),
                           Divisor::of(across),
                           Divisor::of(down),
                           indexer_of(copy.rows),
                           indexer_of(copy.columns),
                           indexer_of(copy.batch)};
  launcher.add(wide ? transpose<Op, loads, stores> : transpose<Op, 1, 1>, task,
               across * down * copy.batch.count);
}

}  // namespace

std::optional<std::string> why_no_kernels() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, gather<Keep<uint32_t>, 4, true>);
  if (status == cudaSuccess) return std::nullopt;
  cudaGetLastError();
  return cudaGetErrorString(status);
}

void launch(const std::vector<Copy>& copies, uint32_t* faults, cudaStream_t stream) {
  Launcher<GatherTask> gathers(faults, stream);
  Launcher<TransposeTask> transposes(faults, stream);
  for (const Copy& whole : copies) {
    split(whole, kTaskElements, [&](const Copy& copy) {
      Transpose transposed;
      const bool tiled = moves_by(copy, 1) && as_transpose(copy, transposed);
      with_operation(copy.from, copy.to, [&](auto op) {
        tiled ? add_transpose<decltype(op)>(transposed, transposes) : add_gather<decltype(op)>(copy, gathers);
      });
    });
  }
  gathers.finish();
  transposes.finish();
}

}  // namespace fastconv::cuda
