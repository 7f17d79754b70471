// Jobs, and the workers that run them.
#include <map>

#include "host/checked_source.h"
#include "host/source_file.h"
#include "python/callbacks.h"

namespace fastconv::python {
namespace {

using ReadSpec = std::tuple<int, int64_t, int, int64_t, py::object>;  // The last is `Axes`.
using Strided = std::tuple<int, Axes>;
using Place = std::tuple<int, int64_t, std::optional<Strided>>;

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
  reads.reserve(specs.size());
  std::map<PyObject*, std::vector<Axis>> converted;  // The experts of a stack share one tuple of axes.
  for (const auto& [buffer, src, from, dst, triples] : specs) {
    const auto [entry, is_new] = converted.try_emplace(triples.ptr());
    std::vector<Axis>& axes = entry->second;
    if (is_new) {
      axes = axes_of(triples.cast<Axes>());
      for (Axis& axis : axes) axis.dst = bytes(axis.dst);
    }
    reads.push_back({buffer, checked_copy(src, bytes(dst), element_of(from), element, axes,
                                          job.buffers().at(buffer).size, bytes(count))});
  }
  return reads;
}

Target checked(const Job& job, const Place& place) {
  const auto& [buffer, offset, strided] = place;
  if (!strided) return {buffer, offset};
  const auto& [code, axes] = *strided;
  const int64_t room = job.buffers().at(buffer).size;
  // Each direction's check finds the overlaps in its own destination.
  const Copy scattering = checked_copy(0, 0, element_of(code), element_of(code), axes_of(axes), room, room);
  const Copy layout = reversed(scattering);
  checked_copy(0, 0, layout.from, layout.to, {layout.axes, layout.axes + layout.rank}, room, room);
  return {buffer, offset, std::make_shared<Copy>(layout)};
}

void add_tensor(Job& job, int code, int64_t count, int64_t row, const std::vector<ReadSpec>& reads,
                const std::optional<Quantization>& quantization, const std::vector<Place>& targets) {
  const Element element = element_of(code);
  Tensor tensor{element,      count, row, checked(job, reads, element, count, 1, width_of(element)),
                quantization, {}};
  for (const Place& place : targets) tensor.targets.push_back(checked(job, place));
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

using OptionalChecksums = std::optional<std::shared_ptr<Checksums>>;

int add_stored(Job& job, int64_t size, std::shared_ptr<const Source> source,
               const OptionalChecksums& checksums) {
  Buffer buffer{Buffer::stored, size};
  buffer.source = checksums ? checked_source(std::move(source), *checksums) : std::move(source);
  return job.add_buffer(std::move(buffer));
}

int add_source(Job& job, const py::bytes& path, int64_t size, uint64_t device, uint64_t inode,
               cpu::WhenCold when_cold, const OptionalChecksums& checksums) {
  return add_stored(job, size, cpu::source_file({path, size, device, inode}, when_cold), checksums);
}

int add_remote(Job& job, py::handle read, int64_t size, int64_t gap, int64_t request, int in_flight,
               int64_t longest, const OptionalChecksums& checksums) {
  const auto is_size = [](int64_t bytes) { return bytes >= 0 && bytes <= int64_t(1) << 40; };
  require(is_size(gap) && is_size(request) && is_size(longest) && in_flight >= 0 && in_flight <= 1024,
          "a source's pace is out of range");
  Pace pace{gap, request, in_flight};
  pace.longest = longest;
  return add_stored(job, size, std::make_shared<RemoteSource>(read, pace), checksums);
}

int add_writer(Job& job, py::handle write, int64_t size) {
  Buffer buffer{Buffer::foreign, size};
  buffer.write = writer_of(write);
  return job.add_buffer(std::move(buffer));
}

std::unique_ptr<Workers> make_workers(std::string level, int device, int threads, int64_t max_memory,
                                      py::handle lender) {
  return std::make_unique<Workers>(std::move(level), device, threads, max_memory,
                                   lender.is_none() ? nullptr : std::make_unique<PythonLender>(lender));
}

}  // namespace

void bind_jobs(py::module_& module) {
  py::enum_<cpu::WhenCold>(module, "WhenCold")
      .value("as_needed", cpu::WhenCold::as_needed)
      .value("direct", cpu::WhenCold::direct)
      .value("into_cache", cpu::WhenCold::into_cache);
  py::enum_<Merge::Operation>(module, "MergeOperation", py::module_local())
      .value("add", Merge::add)
      .value("square", Merge::square)
      .value("multiply", Merge::multiply);
  py::class_<Checksums, std::shared_ptr<Checksums>>(module, "Checksums", py::module_local())
      .def(py::init<const std::vector<Checksums::Stated>&, bool>(), "records"_a, py::kw_only(),
           "accelerated"_a)
      .def("add", [](Checksums& checksums, int64_t offset,
                     std::string_view data) { checksums.add(offset, data.size(), data.data()); })
      .def("small_gaps", &Checksums::small_gaps)
      .def("failures", &Checksums::failures);
  py::class_<Job>(module, "Job", py::module_local())
      .def(py::init<>())
      .def("add_file", [](Job& job, const py::bytes& path,
                          int64_t size) { return job.add_buffer({Buffer::file, size, 0, path}); })
      .def("add_writer", &add_writer, py::keep_alive<1, 2>())
      .def("add_source", &add_source, "path"_a, "size"_a, py::kw_only(), "device"_a, "inode"_a, "when_cold"_a,
           "checksums"_a = py::none())
      .def("add_remote", &add_remote, "read"_a, "size"_a, py::kw_only(), "gap"_a, "request"_a = 0,
           "in_flight"_a = 0, "longest"_a = 0, "checksums"_a = py::none(), py::keep_alive<1, 2>())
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
      .def(py::init(&make_workers), py::kw_only(), "level"_a, "device"_a, "threads"_a, "max_memory"_a,
           "lender"_a, py::keep_alive<1, 6>())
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

}  // namespace fastconv::python
