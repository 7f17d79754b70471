// Several tasks to a launch, since a launch costs more than a small task does.
#pragma once

#include <map>

#include "cuda/access.cuh"

namespace fastconv::cuda {

// The work of one launch, passed as its argument so that nothing has to be allocated or uploaded.
template <class Task>
struct Batch {
  static constexpr int kCapacity = 4000 / (sizeof(Task) + 4);  // Kernel arguments are limited to 4 KiB.
  uint32_t* faults;                                            // For tasks that have no word of their own.
  int count;
  uint32_t ends[kCapacity];  // Each task's blocks follow those of the task before.
  Task tasks[kCapacity];

  // The calling block's task, and its number within that task.
  __device__ __forceinline__ const Task& find(uint32_t& block) const {
    int task = 0;
    while (blockIdx.x >= ends[task]) ++task;
    block = blockIdx.x - (task ? ends[task - 1] : 0);
    return tasks[task];
  }
};

// Collects a batch for each kernel.
template <class Task>
class Launcher {
 public:
  using Kernel = void (*)(Batch<Task>);

  Launcher(uint32_t* faults, cudaStream_t stream) : faults_(faults), stream_(stream) {}

  void add(Kernel kernel, const Task& task, int64_t blocks) {
    Batch<Task>& batch = batches_[kernel];
    batch.ends[batch.count] = (batch.count ? batch.ends[batch.count - 1] : 0) + uint32_t(blocks);
    batch.tasks[batch.count++] = task;
    if (batch.count == Batch<Task>::kCapacity) launch(kernel, batch);
  }

  void finish() {
    for (auto& [kernel, batch] : batches_) {
      if (batch.count) launch(kernel, batch);
    }
  }

 private:
  void launch(Kernel kernel, Batch<Task>& batch) {
    batch.faults = faults_;
    start(kernel, batch, batch.ends[batch.count - 1], stream_);
    batch.count = 0;
  }

  uint32_t* faults_;
  cudaStream_t stream_;
  std::map<Kernel, Batch<Task>> batches_;
};

}  // namespace fastconv::cuda
