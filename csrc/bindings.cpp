// The Python module. Arguments are plain numbers; they are checked here, and the work runs without the GIL.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/errors.h"
#include "cpu/kernels.h"
#include "cuda/kernels.h"
#include "engine/workers.h"
#include "host/memory.h"
#include "schemes/codebooks.h"

namespace py = pybind11;
using namespace py::literals;

namespace fastconv {
namespace {

using Unlocked = py::call_guard<py::gil_scoped_release>;
using Axes = std::vector<std::array<int64_t, 3>>;
using Region = std::pair<int64_t, int64_t>;  // Address and size.

Element element_of(int code) {
  require(code >= 0 && code <= int(Element::f32), "unknown element");
  return Element(code);
}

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

Quantization make_quantization(const std::string& scheme, int64_t keep_begin, int64_t keep_end, float number,
                               const std::optional<std::string>& second, int64_t second_row) {
  Quantization made{scheme_named(scheme), keep_begin, keep_end, number, std::nullopt, second_row};
  if (second) made.second = scheme_named(*second);
  return made;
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
                const std::optional<Quantization>& quantization,
                const std::vector<std::pair<int, int64_t>>& targets) {
  const Element element = element_of(code);
  Tensor tensor{element,      count, row, checked(job, reads, element, count, 1, width_of(element)),
                quantization, {}};
  for (const auto& [buffer, offset] : targets) tensor.targets.push_back({buffer, offset});
  job.add_tensor(std::move(tensor));
}

int add_gathered(Job& job, int code, int32_t rows, int32_t columns, const std::vector<ReadSpec>& specs) {
  const Element element = element_of(code);
  const auto reads = checked(job, specs, element, int64_t(rows) * columns, columns, kMatrixPitch);
  return job.add_matrix({Matrix::gathered, element, rows, columns, reads});
}

using Input = std::optional<int>;

int add_dequantized(Job& job, int element, int64_t rows, int64_t columns, const std::string& code, int codes,
                    Input scales, Input zeros, Input groups, Input table, int64_t block_rows,
                    int64_t block_columns, float zero, bool divides, float factor, float offset) {
  Matrix matrix{Matrix::dequantized, element_of(element), rows, columns};
  matrix.inputs[Matrix::kCodes] = codes;
  matrix.inputs[Matrix::kScales] = scales.value_or(Matrix::kNone);
  matrix.inputs[Matrix::kZeros] = zeros.value_or(Matrix::kNone);
  matrix.inputs[Matrix::kGroups] = groups.value_or(Matrix::kNone);
  matrix.inputs[Matrix::kTable] = table.value_or(Matrix::kNone);
  matrix.code = code_named(code);
  matrix.block = {block_rows, block_columns};
  matrix.formula = {zero, divides, factor, offset};
  return job.add_matrix(matrix);
}

int add_merged(Job& job, int element, int base, int b, int a, float scale, Merge::Operation operation) {
  Matrix matrix{Matrix::merged, element_of(element), job.matrix(base).rows, job.matrix(base).columns};
  matrix.inputs[Matrix::kBase] = base;
  matrix.inputs[Matrix::kB] = b;
  matrix.inputs[Matrix::kA] = a;
  matrix.merge_scale = scale;
  matrix.merge_operation = operation;
  return job.add_matrix(matrix);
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

// What Python would otherwise have to repeat.
void bind_constants(py::module_& module) {
  const auto number = [](Element element) { return int(element); };
  module.attr("elements") = py::dict("raw1"_a = number(Element::raw1), "raw2"_a = number(Element::raw2),
                                     "raw4"_a = number(Element::raw4), "raw8"_a = number(Element::raw8),
                                     "bf16"_a = number(Element::bf16), "fp16"_a = number(Element::f16),
                                     "fp32"_a = number(Element::f32));
  module.attr("overflowed") = uint32_t(kOverflowed);
  module.attr("nf4_values") = py::bytes(reinterpret_cast<const char*>(kNf4Values), sizeof kNf4Values);
  module.attr("nested_values") =
      py::bytes(reinterpret_cast<const char*>(kNestedValues), sizeof kNestedValues);
}

void bind_quantization(py::module_& module) {
  py::class_<Quantization>(module, "Quantization", py::module_local())
      .def(py::init(&make_quantization), "scheme"_a, py::kw_only(), "keep_begin"_a, "keep_end"_a, "number"_a,
           "second"_a, "second_row"_a);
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

void bind_jobs(py::module_& module) {
  py::enum_<Merge::Operation>(module, "MergeOperation", py::module_local())
      .value("add", Merge::add)
      .value("square", Merge::square)
      .value("multiply", Merge::multiply);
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
      .def("add_dequantized", &add_dequantized, py::kw_only(), "element"_a, "rows"_a, "columns"_a, "code"_a,
           "codes"_a, "scales"_a, "zeros"_a, "groups"_a, "table"_a, "block_rows"_a, "block_columns"_a,
           "zero"_a, "divides"_a, "factor"_a, "offset"_a)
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
          "summarize",
          [](Workers& workers, const Job& job, const py::object& progress) {
            return workers.summarize(job, progress_of(progress));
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
  fastconv::bind_constants(module);
  fastconv::bind_quantization(module);
  fastconv::bind_cpu(module);
  fastconv::bind_cuda(module);
  fastconv::bind_jobs(module);
}
