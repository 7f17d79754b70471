// The Python module, its constants and its exceptions.
#include <cstring>

#include "core/transform.h"
#include "python/common.h"
#include "schemes/all.h"

namespace fastconv::python {
namespace {

// Classes of their own, so that nothing which a callback raises is mistaken for one.
py::handle short_file, replaced_file, no_thread, bad_value;

// Paths are bytes, which need not be UTF-8.
void translate(std::exception_ptr failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const FileError& error) {
    errno = error.code;
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.what());
  } catch (const ShortFile& error) {
    PyErr_SetObject(short_file.ptr(), py::bytes(error.what()).ptr());
  } catch (const ReplacedFile& error) {
    PyErr_SetObject(replaced_file.ptr(), py::bytes(error.what()).ptr());
  } catch (const NoThread& error) {
    PyErr_SetString(no_thread.ptr(), error.what());
  } catch (const BadValue& error) {
    PyErr_SetObject(bad_value.ptr(), py::make_tuple(error.tensor, error.faults).ptr());
  }
}

void bind_errors(py::module_& module) {
  short_file = py::exception<ShortFile>(module, "ShortFile").release();
  replaced_file = py::exception<ReplacedFile>(module, "ReplacedFile").release();
  no_thread = py::exception<NoThread>(module, "NoThread").release();
  bad_value = py::exception<BadValue>(module, "BadValue").release();
  py::register_local_exception_translator(translate);
}

template <class... Members>
py::dict units_of(List<Members...>) {
  py::dict units;
  ((units[Members::kName] = py::make_tuple(Members::kUnit.rows, Members::kUnit.columns)), ...);
  return units;
}

template <class... Members>
py::dict cells_of(List<Members...>) {
  py::dict cells;
  ((cells[Members::kName] = py::make_tuple(Members::kCell.rows, Members::kCell.columns, Members::kCell.bytes,
                                           Members::kTableSize)),
   ...);
  return cells;
}

// What Python would otherwise have to repeat.
void bind_constants(py::module_& module) {
  const auto number = [](Element element) { return int(element); };
  module.attr("elements") = py::dict("raw1"_a = number(Element::raw1), "raw2"_a = number(Element::raw2),
                                     "raw4"_a = number(Element::raw4), "raw8"_a = number(Element::raw8),
                                     "bf16"_a = number(Element::bf16), "fp16"_a = number(Element::f16),
                                     "fp32"_a = number(Element::f32));
  module.attr("schemes") = units_of(Schemes{});
  module.attr("codes") = cells_of(Codes{});
  module.attr("overflowed") = uint32_t(kOverflowed);
  module.attr("nf4_values") = py::bytes(reinterpret_cast<const char*>(kNf4Values), sizeof kNf4Values);
  module.attr("nested_values") =
      py::bytes(reinterpret_cast<const char*>(kNestedValues), sizeof kNestedValues);
}

// Assigning to a memoryview would hold the GIL, and with it every other thread that moves a request's bytes.
void copy_bytes(const py::buffer& target, const py::buffer& source) {
  const py::buffer_info to = target.request(true), from = source.request();
  const auto is_bytes = [](const py::buffer_info& view) {
    return view.ndim == 1 && view.itemsize == 1 && view.strides[0] == 1;
  };
  require(is_bytes(to) && is_bytes(from) && to.size == from.size, "two runs of as many bytes are needed");
  const py::gil_scoped_release unlocked;
  std::memmove(to.ptr, from.ptr, to.size);
}

}  // namespace
}  // namespace fastconv::python

PYBIND11_MODULE(_native, module) {
  using namespace fastconv::python;
  bind_errors(module);
  bind_constants(module);
  bind_kernels(module);
  bind_jobs(module);
  bind_tuples(module);
  bind_headers(module);
  module.def("copy_bytes", &copy_bytes);
}
