// What the parts of the Python module share. Arguments are plain numbers, in the tuples that
// fastconv/descriptors.py names. They are checked here, and the work runs without the GIL.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/copy.h"
#include "core/errors.h"

namespace fastconv::python {

namespace py = pybind11;
using namespace py::literals;

using Unlocked = py::call_guard<py::gil_scoped_release>;
using Axes = std::vector<std::array<int64_t, 3>>;
using Region = std::pair<int64_t, int64_t>;  // Address and size.

inline Element element_of(int code) {
  require(code >= 0 && code <= int(Element::f32), "unknown element");
  return Element(code);
}

inline std::vector<Axis> axes_of(const Axes& triples) {
  std::vector<Axis> axes;
  for (const auto& [count, src, dst] : triples) axes.push_back({count, src, dst});
  return axes;
}

// A named tuple that the cycle collector does not track. See tuples.cpp.
py::object acyclic(const py::type& kind, std::initializer_list<py::handle> fields);

void bind_headers(py::module_& module);
void bind_kernels(py::module_& module);
void bind_jobs(py::module_& module);
void bind_tuples(py::module_& module);

}  // namespace fastconv::python
