// The Python module. Arguments are plain numbers; they are checked here, and the work runs without the GIL.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/errors.h"
#include "cpu/kernels.h"
#include "cuda/kernels.h"
#include "engine/workers.h"
#include "host/memory.h"

namespace py = pybind11;

namespace fastconv {
namespace {

using Unlocked = py::call_guard<py::gil_scoped_release>;
using Axes = std::vector<std::array<int64_t, 3>>;
using Region = std::pair<int64_t, int64_t>;  // Address and size.

template <auto last>
auto enum_of(int code) {
  require(code >= 0 && code <= int(last), "unknown element, scheme or code");
  return decltype(last)(code);
}

Element element_of(int code) { return enum_of<Element::f32>(code); }

std::vector<Axis> axes_of(const Axes& triples) {
  std::vector<Axis> axes;
  for (const auto& [count, src, dst] : triples) axes.push_back({count, src, dst});
  return axes;
}

// Source region, offset and element; the same for the destination; axes.
using MemoryCopy = std::tuple<Region, int64_t, int, Region, int64_t, int, Axes>;

std::vector<Copy> checked(const std::vector<MemoryCopy>& specs) {
  std::vector<Copy> copies;
  for (const auto& [source, src, from, target, dst, to, axes] : specs) {
    Copy copy =
        checked_copy(src, dst, element_of(from), element_of(to), axes_of(axes), source.second, target.second);
    copy.src += source.first;
    copy.dst += target.first;
    copies.push_back(copy);
  }
  return copies;
}

// Scheme, the columns to keep, offset.
using QuantizationSpec = std::tuple<int, int64_t, int64_t, float>;

Quantization quantization_of(const QuantizationSpec& spec) {
  const auto [scheme, begin, end, offset] = spec;
  return {enum_of<Scheme::nested>(scheme), begin, end, offset};
}

// Quantization; element, count and row length; regions of the weights, three targets, and NF4's scales
// between.
using MemoryQuantize = std::tuple<QuantizationSpec, int, int64_t, int64_t, std::array<Region, 5>>;

std::vector<Quantize> checked(const MemoryQuantize& spec) {
  const auto& [given, code, count, row, regions] = spec;
  const Quantization quantization = quantization_of(given);
  const Element element = element_of(code);
  require(count <= regions[0].second / width_of(element), "the weights leave their buffer");
  check_quantization(quantization, element, count, row);
  const QuantizedTile size = quantized_size(quantization, element, count, row);
  const int64_t targets[] = {regions[1].first, regions[2].first, regions[3].first};
  for (int part = 0; part < 3; ++part)
    require(size.bytes[part] <= regions[1 + part].second, "a result leaves its buffer");
  require(size.between <= regions[4].second, "a result leaves its buffer");
  return quantize_steps(quantization, element, count, row, regions[0].first, targets, regions[4].first);
}

// Buffer, offset and element of the source; offset in the tensor; axes. The tensor's side counts elements.
using ReadSpec = std::tuple<int, int64_t, int, int64_t, Axes>;

// Rows of `row` elements lie `pitch` bytes apart.
std::vector<Read> checked(const Job& job, const std::vector<ReadSpec>& specs, Element element, int64_t count,
                          int64_t row, int64_t pitch) {
  require(count >= 0 && count < int64_t(1) << 52 && row >= 1 && count / row <= (int64_t(1) << 56) / pitch,
          "a tensor is too large");
  const auto bytes = [&](int64_t elements) {
    require(elements >= 0 && elements <= count, "a copy leaves its tensor");
    return elements / row * pitch + elements % row * width_of(element);
  };
  std::vector<Read> reads;
  for (const auto& [buffer, src, from, dst, triples] : specs) {
    std::vector<Axis> axes = axes_of(triples);
    for (Axis& axis : axes) axis.dst = bytes(axis.dst);
    reads.push_back({buffer, checked_copy(src, bytes(dst), element_of(from), element, axes,
                                          job.buffers().at(buffer).size, bytes(count))});
  }
  return reads;
}

void add_tensor(Job& job, int code, int64_t count, int64_t row, const std::vector<ReadSpec>& reads,
                const std::optional<QuantizationSpec>& quantization,
                const std::vector<std::pair<int, int64_t>>& targets) {
  const Element element = element_of(code);
  Tensor tensor{element, count, row, checked(job, reads, element, count, 1, width_of(element)), {}, {}};
  if (quantization) tensor.quantization = quantization_of(*quantization);
  for (const auto& [buffer, offset] : targets) tensor.targets.push_back({buffer, offset});
  job.add_tensor(std::move(tensor));
}

int add_gathered(Job& job, int code, int32_t rows, int32_t columns, const std::vector<ReadSpec>& specs) {
  const Element element = element_of(code);
  const auto reads = checked(job, specs, element, int64_t(rows) * columns, columns, kMatrixPitch);
  return job.add_matrix({Matrix::gathered, element, rows, columns, reads, {}, {}, 0, 0, 0});
}

int add_dequantized(Job& job, int element, int code, std::array<int, 3> inputs, int64_t block_rows,
                    int64_t block_columns, float offset) {
  const Matrix& codes = job.matrix(inputs[0]);
  const Code kind = enum_of<Code::table8>(code);
  return job.add_matrix({Matrix::dequantized,
                         element_of(element),
                         codes.rows,
                         codes.columns * codes_per_byte(kind),
                         {},
                         {inputs[0], inputs[1], inputs[2]},
                         kind,
                         block_rows,
                         block_columns,
                         offset});
}

int add_merged(Job& job, int element, int base, int b, int a, float scale) {
  const Matrix& matrix = job.matrix(base);
  return job.add_matrix(
      {Matrix::merged, element_of(element), matrix.rows, matrix.columns, {}, {base, b, a}, {}, 0, 0, scale});
}

// Runs on the calling thread now and then, which is also when Ctrl-C is noticed.
Progress progress_of(const py::object& callback) {
  return [&](int64_t done) {
    const py::gil_scoped_acquire locked;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    if (!callback.is_none()) callback(done);
  };
}

// Paths are bytes, which need not be UTF-8.
void translate(std::exception_ptr failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const FileError& error) {
    errno = error.code;
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.what());
  } catch (const ShortFile& error) {
    PyErr_SetObject(PyExc_EOFError, py::bytes(error.what()).ptr());
  } catch (const BadValue& error) {
    PyErr_SetObject(PyExc_ArithmeticError, py::make_tuple(error.tensor, error.faults).ptr());
  }
}

void bind_cpu(py::module_& module) {
  module.attr("nf4_values") = py::bytes(reinterpret_cast<const char*>(kNf4Values), sizeof kNf4Values);
  module.attr("nested_values") =
      py::bytes(reinterpret_cast<const char*>(kNestedValues), sizeof kNestedValues);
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
      [](const MemoryQuantize& spec, const std::string& level, int threads) {
        uint32_t faults = 0;
        for (const Quantize& step : checked(spec))
          faults |= cpu::run_parallel(cpu::level_named(level), step, std::max(threads, 1));
        return faults;
      },
      Unlocked());
  module.def(
      "exact_mean",
      [](Region numbers) {
        ExactMean mean;
        mean.add(reinterpret_cast<const char*>(numbers.first), numbers.second / 4);
        return mean.value();
      },
      Unlocked());
}

void bind_cuda(py::module_& module) {
  py::register_local_exception<CudaError>(module, "CudaError", PyExc_RuntimeError);
#ifdef FASTCONV_CUDA
  module.attr("cuda_architectures") = FASTCONV_CUDA;
  module.def("cuda_devices", &cuda::device_names, Unlocked());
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
      [](const MemoryQuantize& spec, int device, uintptr_t stream, uintptr_t faults) {
        cuda::on_device(device, [&] {
          for (const Quantize& step : checked(spec))
            cuda::launch(step, reinterpret_cast<uint32_t*>(faults), reinterpret_cast<CUstream_st*>(stream));
        });
      },
      Unlocked());
#else
  module.attr("cuda_architectures") = py::none();
#endif
}

void bind_jobs(py::module_& module) {
  py::class_<Job>(module, "Job", py::module_local())
      .def(py::init<>())
      .def("add_file", [](Job& job, const py::bytes& path,
                          int64_t size) { return job.add_buffer({Buffer::file, size, 0, path}); })
      .def("add_memory",
           [](Job& job, int64_t address, int64_t size, bool on_device) {
             return job.add_buffer({on_device ? Buffer::device : Buffer::host, size, address});
           })
      .def(
          "add_bytes",
          [](Job& job, const py::bytes& data) {
            const std::string_view view = data;
            return job.add_buffer(
                {Buffer::host, int64_t(view.size()), reinterpret_cast<int64_t>(view.data())});
          },
          py::keep_alive<1, 2>())
      .def("add_gathered", &add_gathered)
      .def("add_dequantized", &add_dequantized)
      .def("add_merged", &add_merged)
      .def("add_tensor", &add_tensor);
  py::class_<Workers>(module, "Workers", py::module_local())
      .def(py::init<std::string, int, int, int64_t>())
      .def("release", &Workers::release, Unlocked())
      .def(
          "write",
          [](Workers& workers, const Job& job, bool checksums, bool write_back, const py::object& progress) {
            return workers.write(job, checksums, write_back, progress_of(progress));
          },
          Unlocked())
      .def(
          "mean_scales",
          [](Workers& workers, const Job& job, const py::object& progress) {
            return workers.mean_scales(job, progress_of(progress));
          },
          Unlocked())
      .def(
          "compare",
          [](Workers& workers, const Job& job, const py::object& progress) {
            return workers.compare(job, progress_of(progress));
          },
          Unlocked());
}

}  // namespace
}  // namespace fastconv

PYBIND11_MODULE(_native, module) {
  py::register_local_exception_translator(fastconv::translate);
  fastconv::bind_cpu(module);
  fastconv::bind_cuda(module);
  fastconv::bind_jobs(module);
}
