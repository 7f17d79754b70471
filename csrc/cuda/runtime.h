// Thin owners for CUDA runtime objects. Every failure becomes a CudaError, and nothing leaks.
#pragma once

#include <cuda_runtime.h>

#include <memory>

#include "core/errors.h"

namespace fastconv::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Otherwise the next, innocent call would report it again.
  throw CudaError(std::string(action) + ": " + cudaGetErrorString(status));
}

// Makes a device current for this thread, and puts the caller's back afterwards.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "finding the current GPU");
    check(cudaSetDevice(device), "selecting the GPU");
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_ = 0;
};

// Waits for queued work first, so that the buffers it uses may be freed afterwards.
struct DestroyStream {
  void operator()(cudaStream_t stream) const {
    cudaStreamSynchronize(stream);
    cudaStreamDestroy(stream);
  }
};
struct DestroyEvent {
  void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
};
struct FreeDevice {
  void operator()(char* data) const { cudaFree(data); }
};
struct FreePinned {
  void operator()(char* data) const { cudaFreeHost(data); }
};

using Stream = std::unique_ptr<CUstream_st, DestroyStream>;
using Event = std::unique_ptr<CUevent_st, DestroyEvent>;
using DeviceMemory = std::unique_ptr<char, FreeDevice>;
using PinnedMemory = std::unique_ptr<char, FreePinned>;

inline Stream make_stream() {
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return Stream(stream);
}

inline Event make_event() {
  cudaEvent_t event;
  // A thread that spun while it waited would take a core from one that reads.
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync),
        "creating an event");
  return Event(event);
}

inline DeviceMemory allocate_device(size_t bytes) {
  void* data;
  check(cudaMalloc(&data, bytes), "allocating GPU memory");
  return DeviceMemory(static_cast<char*>(data));
}

inline PinnedMemory allocate_pinned(size_t bytes) {
  void* data;
  check(cudaHostAlloc(&data, bytes, cudaHostAllocDefault), "allocating pinned memory");
  return PinnedMemory(static_cast<char*>(data));
}

}  // namespace fastconv::cuda
