#include <dlfcn.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx;

struct Queue {
  std::deque<std::function<void()>> work;
  uint64_t queued = 0, done = 0;

  void run_until(uint64_t count) {
    for (; done < count; ++done) {
      const auto step = std::move(work.front());
      work.pop_front();
      step();
    }
  }
};

struct CUstream_st {
  std::shared_ptr<Queue> queue = std::make_shared<Queue>();
};

struct CUevent_st {
  std::shared_ptr<Queue> queue;
  uint64_t position = 0;

  void wait() const {
    if (queue) queue->run_until(position);
  }
};

namespace {

constexpr int kDevices = 2;
constexpr size_t kStackBytes = 64 << 10;

std::recursive_mutex mutex;
thread_local int current_device = 0;
bool reversed = false, has_kernels = true, runs_kernels = true;
long calls_until_failure = -1, live_objects = 0, launches = 0, device_bytes = 0, peak_device_bytes = 0;
long calls = 0, allocations = 0, downloads = 0, uploaded_bytes = 0;
std::map<void*, size_t> device_allocations;
std::set<const void*> launched;

[[noreturn]] void fail(const char* reason) {
  fprintf(stderr, "CUDA shim: %s\n", reason);
  abort();
}

template <class Action>
cudaError_t call(Action action) {
  const std::lock_guard lock(mutex);
  ++calls;
  if (calls_until_failure >= 0 && calls_until_failure-- == 0) return cudaErrorInjected;
  action();
  return cudaSuccess;
}

// Releasing never fails, so that a test can tell a leak from an injected error.
template <class Action>
cudaError_t release(Action action) {
  const std::lock_guard lock(mutex);
  ++calls;
  action();
  --live_objects;
  return cudaSuccess;
}

// The default stream runs at once.
cudaError_t enqueue(cudaStream_t stream, std::function<void()> step, bool eager = false) {
  return call([&] {
    if (!stream) return step();
    stream->queue->work.push_back(std::move(step));
    ++stream->queue->queued;
    if (eager) stream->queue->run_until(stream->queue->queued);
  });
}

cudaError_t allocate(void** data, size_t bytes) {
  return call([&] {
    if (posix_memalign(data, 256, bytes)) fail("out of memory");
    memset(*data, 0xCD, bytes);
    ++allocations;
    ++live_objects;
  });
}

struct Fiber {
  enum State { ready, at_barrier, at_shuffle, finished } state;
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  uint32_t offered, received;
  int distance;
};

Fiber fibers[1024];
ucontext_t scheduler;
const std::function<void()>* kernel;

void yield(Fiber::State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  swapcontext(&fiber.context, &scheduler);
}

// Fibers are reused from block to block, and from launch to launch.
void fiber_main() {
  for (;;) {
    (*kernel)();
    yield(Fiber::finished);
  }
}

void start_fibers(unsigned count) {
  static unsigned started = 0;
  for (; started < count; ++started) {
    ucontext_t& context = fibers[started].context;
    getcontext(&context);
    context.uc_stack = {fibers[started].stack.get(), 0, kStackBytes};
    makecontext(&context, fiber_main, 0);
  }
}

// Completes the shuffle of a warp, if it waits at one.
bool exchange(Fiber* warp) {
  int waiting = 0;
  for (int lane = 0; lane < 32; ++lane) waiting += warp[lane].state == Fiber::at_shuffle;
  if (waiting % 32) fail("only part of a warp reached a shuffle");
  for (int lane = 0; lane < waiting; ++lane) {
    warp[lane].received = warp[lane ^ warp[lane].distance].offered;
    warp[lane].state = Fiber::ready;
  }
  return waiting;
}

// Each thread runs as far as it can before the next one starts, so a missing barrier shows in one order.
void run_block(unsigned threads) {
  for (unsigned t = 0; t < threads; ++t) fibers[t].state = Fiber::ready;
  for (;;) {
    for (unsigned w = 0; w < threads; w += 32) {
      const unsigned first = reversed ? threads - 32 - w : w;
      do {
        for (unsigned lane = 0; lane < 32; ++lane) {
          threadIdx.x = first + (reversed ? 31 - lane : lane);
          if (fibers[threadIdx.x].state == Fiber::ready)
            swapcontext(&scheduler, &fibers[threadIdx.x].context);
        }
      } while (exchange(fibers + first));
    }
    unsigned waiting = 0;
    for (unsigned t = 0; t < threads; ++t) waiting += fibers[t].state == Fiber::at_barrier;
    if (waiting == 0) return;
    if (waiting != threads) fail("only part of a block reached a barrier");
    for (unsigned t = 0; t < threads; ++t) fibers[t].state = Fiber::ready;
  }
}

}  // namespace

void __syncthreads() { yield(Fiber::at_barrier); }

uint32_t __shfl_xor_sync(uint32_t lanes, uint32_t value, int distance) {
  if (lanes != 0xFFFFFFFF) fail("only whole-warp shuffles are emulated");
  Fiber& fiber = fibers[threadIdx.x];
  fiber.offered = value;
  fiber.distance = distance;
  yield(Fiber::at_shuffle);
  return fiber.received;
}

cudaError_t shim_load_kernels() { return has_kernels ? cudaSuccess : cudaErrorNoKernelImageForDevice; }

cudaError_t shim_launch(const cudaLaunchConfig_t& config, const void* function,
                        std::function<void()> thread) {
  const unsigned blocks = config.gridDim.x, threads = config.blockDim.x;
  if (blocks == 0 || blocks >> 31 || threads == 0 || threads > 1024 || threads % 32)
    return cudaErrorInvalidValue;
  return enqueue(config.stream, [=] {
    ++launches;
    launched.insert(function);
    if (!runs_kernels) return;
    kernel = &thread;
    start_fibers(threads);
    for (unsigned block = 0; block < blocks; ++block) {
      blockIdx.x = reversed ? blocks - 1 - block : block;
      run_block(threads);
    }
  });
}

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorNoKernelImageForDevice) return "no kernel image is available";
  return error == cudaErrorInjected ? "injected failure" : "invalid value";
}
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { return *count = kDevices, cudaSuccess; }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  return strcpy(properties->name, "emulator"), cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) { return *device = current_device, cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return cudaErrorInvalidValue;
  return call([&] { current_device = device; });
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  const std::lock_guard lock(mutex);
  if (const cudaError_t error = allocate(data, bytes)) return error;
  device_bytes += device_allocations[*data] = bytes;
  peak_device_bytes = std::max(peak_device_bytes, device_bytes);
  return cudaSuccess;
}

// Unlike the real ones these do not wait for the device, so work that still uses the memory is caught.
cudaError_t cudaFree(void* data) {
  return release([&] {
    device_bytes -= device_allocations.extract(data).mapped();
    free(data);
  });
}
cudaError_t cudaFreeHost(void* data) {
  return release([&] { free(data); });
}
cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned) { return allocate(data, bytes); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return call([&] { *stream = new CUstream_st, ++live_objects; });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const std::lock_guard lock(mutex);
  ++calls;
  if (stream) stream->queue->run_until(stream->queue->queued);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return release([&] { delete stream; });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  if (!(flags & cudaEventBlockingSync)) fail("waiting for this event would spin");
  return call([&] { *event = new CUevent_st, ++live_objects; });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call([&] { *event = stream ? CUevent_st{stream->queue, stream->queue->queued} : CUevent_st{}; });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call([&] { event->wait(); });
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return release([&] { delete event; });
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  return enqueue(stream, [=] { memset(data, value, bytes); });
}

// In reverse mode uploads run as early as allowed, which catches one that overwrites bytes still in use.
cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const std::lock_guard lock(mutex);
  downloads += kind == cudaMemcpyDeviceToHost;
  uploaded_bytes += kind == cudaMemcpyHostToDevice ? long(bytes) : 0;
  return enqueue(stream, [=] { memcpy(dst, src, bytes); }, reversed && kind == cudaMemcpyHostToDevice);
}

// Controls for the tests, through ctypes.
#pragma GCC visibility push(default)
extern "C" {
void shim_set_reverse(int on) { reversed = on; }
void shim_fail_after(int calls) { calls_until_failure = calls; }
int shim_live_objects() { return int(live_objects); }
int shim_launches() { return int(launches); }
int shim_calls() { return int(calls); }
int shim_allocations() { return int(allocations); }
int shim_downloads() { return int(downloads); }
int shim_uploaded_kilobytes() { return int(uploaded_bytes >> 10); }
void shim_set_has_kernels(int on) { has_kernels = on; }
void shim_set_runs_kernels(int on) { runs_kernels = on; }  // Off to count the calls of a large load quickly.
void shim_forget_launches() { launched.clear(); }
int shim_was_launched(int offset) {  // Of a kernel in this library.
  Dl_info library;
  dladdr(&launched, &library);
  return int(launched.count(static_cast<char*>(library.dli_fbase) + offset));
}
int shim_current_device() { return current_device; }
int shim_take_peak_device_bytes() {
  const long peak = peak_device_bytes;
  peak_device_bytes = device_bytes;
  return int(peak);
}
void* shim_new_stream() { return new CUstream_st; }
int shim_queued(void* stream) { return int(static_cast<cudaStream_t>(stream)->queue->work.size()); }
void shim_finish_stream(void* stream) {
  cudaStreamSynchronize(static_cast<cudaStream_t>(stream));
  delete static_cast<cudaStream_t>(stream);
}
}
#pragma GCC visibility pop
