// The CUDA back end as the rest of the extension sees it. Needs no CUDA header.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/copy.h"
#include "core/transform.h"

struct CUstream_st;

namespace fastconv::cuda {

// A step, and the word that its `Fault` bits go to.
template <class Step>
struct Task {
  Step step;
  uint32_t* faults;
};

// Each queues work between device addresses on `stream` of the current device. `Fault` bits are added to
// `*faults`, on the device, unless that is null. They allocate nothing and do not wait. The members of a list
// share launches, and run in any order.
void launch(const std::vector<Copy>& copies, uint32_t* faults, CUstream_st* stream);
void launch(const Quantize& step, uint32_t* faults, CUstream_st* stream);
void launch(const std::vector<Task<Dequantize>>& tasks, CUstream_st* stream);
void launch(const std::vector<Task<Merge>>& tasks, CUstream_st* stream);

// Runs `action` with `device` current, and then puts the thread's own back.
void on_device(int device, const std::function<void()>& action);

// For threads of our own. Putting their default device back would create a context on it.
void select_device(int device);

// Nothing if this build has code that the current device can run.
std::optional<std::string> why_no_kernels();

// Each as 1000 * major + 10 * minor. With no driver, that one is 0.
struct Versions {
  int runtime, driver;
};
Versions versions();

// Throws CudaError if there is no usable driver.
std::vector<std::string> device_names();

}  // namespace fastconv::cuda
