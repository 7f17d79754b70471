// The kernels on memory that the caller holds.
#include "cpu/kernels.h"

#include "cuda/kernels.h"
#include "engine/quantization.h"
#include "host/memory.h"
#include "host/threads.h"
#include "python/common.h"

namespace fastconv::python {
namespace {

using Side = std::tuple<Region, int64_t, int>;
using MemoryCopy = std::tuple<Side, Side, Axes>;

std::vector<Copy> checked(const std::vector<MemoryCopy>& specs) {
  std::vector<Copy> copies;
  for (const auto& [source, target, axes] : specs) {
    const auto& [from_region, src, from] = source;
    const auto& [to_region, dst, to] = target;
    Copy copy = checked_copy(src, dst, element_of(from), element_of(to), axes_of(axes), from_region.second,
                             to_region.second);
    copy.src += from_region.first;
    copy.dst += to_region.first;
    copies.push_back(copy);
  }
  return copies;
}

Quantization make_quantization(
    const std::string& scheme, int64_t keep_begin, int64_t keep_end, float number,
    const std::optional<std::string>& second, int64_t second_row,
    const std::optional<std::tuple<int, std::vector<float>, int64_t>>& importance) {
  Quantization made{scheme_named(scheme), keep_begin, keep_end, number, std::nullopt, second_row};
  if (second) made.second = scheme_named(*second);
  if (importance) {
    const auto& [sums, counts, rows] = *importance;
    made.importance = {sums, counts, rows};
  }
  return made;
}

std::vector<int64_t> result_sizes(const Quantization& quantization, int code, int64_t count, int64_t row) {
  check_quantization(quantization, element_of(code), count, row);
  std::vector<int64_t> sizes;
  for (const int64_t bytes : quantized_size(quantization, element_of(code), count, row).bytes) {
    if (bytes) sizes.push_back(bytes);
  }
  return sizes;
}

// The steps that quantize weights which are in memory already.
struct QuantizeSteps {
  std::vector<Quantize> steps;
};

QuantizeSteps make_steps(const Quantization& quantization, int code, int64_t row, Region weights,
                         std::vector<Region> results, Region between) {
  const Element element = element_of(code);
  const int64_t count = weights.second / width_of(element);
  check_quantization(quantization, element, count, row);
  require(!quantization.importance, "only a job can supply an importance");
  const QuantizedTile size = quantized_size(quantization, element, count, row);
  results.resize(std::size(size.bytes));
  std::vector<int64_t> targets;
  for (const auto& [address, room] : results) {
    require(size.bytes[targets.size()] <= room, "a result leaves its buffer");
    targets.push_back(address);
  }
  require(size.between <= between.second, "a result leaves its buffer");
  return {quantize_steps(quantization, element, count, row, weights.first, targets.data(), between.first)};
}

void bind_quantization(py::module_& module) {
  py::class_<Quantization>(module, "Quantization", py::module_local())
      .def(py::init(&make_quantization), "scheme"_a, py::kw_only(), "keep_begin"_a, "keep_end"_a, "number"_a,
           "second"_a, "second_row"_a, "importance"_a = py::none())
      .def("sizes", &result_sizes);
  py::class_<QuantizeSteps>(module, "QuantizeSteps", py::module_local())
      .def(py::init(&make_steps), "quantization"_a, py::kw_only(), "element"_a, "row"_a, "weights"_a,
           "results"_a, "between"_a);
  py::class_<ScaleSummary>(module, "ScaleSummary", py::module_local())
      .def(py::init([](Region numbers) {
        ScaleSummary summary;
        summary.add(reinterpret_cast<const char*>(numbers.first), numbers.second / 4);
        return summary;
      }))
      .def_property_readonly("mean", &ScaleSummary::mean)
      .def_property_readonly("largest", &ScaleSummary::largest);
}

void bind_cpu(py::module_& module) {
  module.def("prefer_huge_pages", [](Region memory) { cpu::prefer_huge_pages(memory.first, memory.second); });
  module.def("levels", [] {
    std::vector<std::string> names;
    for (const cpu::Level* level : cpu::supported_levels()) names.emplace_back(level->name);
    return names;
  });
  module.def(
      "copy_cpu",
      [](const std::vector<MemoryCopy>& copies, const std::string& level, int threads) {
        return cpu::run_parallel(cpu::level_named(level), checked(copies), std::max(threads, 1));
      },
      Unlocked());
  module.def(
      "quantize_cpu",
      [](const QuantizeSteps& work, const std::string& level, int threads) {
        uint32_t faults = 0;
        for (const Quantize& step : work.steps)
          faults |= cpu::run_parallel(cpu::level_named(level), step, std::max(threads, 1));
        return faults;
      },
      Unlocked());
}

void bind_cuda(py::module_& module) {
  py::register_local_exception<CudaError>(module, "CudaError", PyExc_RuntimeError);
#ifdef FASTCONV_CUDA
  module.attr("cuda_architectures") = FASTCONV_CUDA;
  module.def("cuda_devices", &cuda::device_names, Unlocked());
  module.def("cuda_versions", [] {
    const cuda::Versions versions = cuda::versions();
    return std::pair(versions.runtime, versions.driver);
  });
  module.def(
      "why_no_kernels",
      [](int device) {
        std::optional<std::string> reason;
        // On a thread of its own, so that the caller's current device is neither changed nor initialised.
        const auto check = [&](const cpu::Stop&) {
          cuda::select_device(device);
          reason = cuda::why_no_kernels();
        };
        cpu::run_workers(1, check, [] {});
        return reason;
      },
      Unlocked());
  module.def(
      "copy_cuda",
      [](const std::vector<MemoryCopy>& copies, int device, uintptr_t stream, uintptr_t faults) {
        cuda::on_device(device, [&] {
          cuda::launch(checked(copies), reinterpret_cast<uint32_t*>(faults),
                       reinterpret_cast<CUstream_st*>(stream));
        });
      },
      Unlocked());
  module.def(
      "quantize_cuda",
      [](const QuantizeSteps& work, int device, uintptr_t stream, uintptr_t faults) {
        cuda::on_device(device, [&] {
          for (const Quantize& step : work.steps)
            cuda::launch(step, reinterpret_cast<uint32_t*>(faults), reinterpret_cast<CUstream_st*>(stream));
        });
      },
      Unlocked());
#else
  module.attr("cuda_architectures") = py::none();
#endif
}

}  // namespace

void bind_kernels(py::module_& module) {
  bind_quantization(module);
  bind_cpu(module);
  bind_cuda(module);
}

}  // namespace fastconv::python
