#include "cuda/kernels.h"
#include "cuda/runtime.h"

namespace fastconv::cuda {

void on_device(int device, const std::function<void()>& action) {
  const DeviceGuard guard(device);
  action();
}

void select_device(int device) { check(cudaSetDevice(device), "selecting the GPU"); }

Versions versions() {
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "asking for the driver's version");
  return {CUDART_VERSION, driver};
}

std::vector<std::string> device_names() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "looking for GPUs");
  std::vector<std::string> names;
  for (int device = 0; device < count; ++device) {
    cudaDeviceProp properties;
    check(cudaGetDeviceProperties(&properties, device), "describing a GPU");
    names.emplace_back(properties.name);
  }
  return names;
}

}  // namespace fastconv::cuda
