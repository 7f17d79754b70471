// Named tuples for the planner, which makes several for each of a hundred thousand tensors.
//
// Each one that Python makes is tracked by its cycle collector, whose passes then take as long as the
// planning. A library may not change the collector's settings, but it may keep its own objects out of it.
#include "python/common.h"

namespace fastconv::python {
namespace {

template <class Field>
PyObject* new_acyclic(PyObject* type, const Field* fields, Py_ssize_t count) {
  auto* const kind = type && PyType_Check(type) ? reinterpret_cast<PyTypeObject*>(type) : nullptr;
  if (kind == nullptr || kind->tp_base != &PyTuple_Type) {
    PyErr_SetString(PyExc_TypeError, "expected a named tuple's class, and its fields");
    return nullptr;
  }
  PyObject* const made = kind->tp_alloc(kind, count);
  if (made == nullptr) return nullptr;
#if PY_VERSION_HEX >= 0x030e0000
  reinterpret_cast<PyTupleObject*>(made)->ob_hash = -1;  // Not computed yet.
#endif
  for (Py_ssize_t field = 0; field < count; ++field)
    PyTuple_SET_ITEM(made, field, py::handle(fields[field]).inc_ref().ptr());
  PyObject_GC_UnTrack(made);
  return made;
}

PyObject* call_acyclic(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return new_acyclic(count > 0 ? arguments[0] : nullptr, arguments + 1, count - 1);
}

// For a dict, or an instance of a plain class, that nothing which it holds will ever refer back to.
PyObject* untracked(PyObject*, PyObject* object) {
  if (PyObject_GC_IsTracked(object)) PyObject_GC_UnTrack(object);
  return py::handle(object).inc_ref().ptr();
}

// Bound without pybind11, whose dispatch would cost more than the work.
PyMethodDef methods[] = {
    {"acyclic", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_acyclic)), METH_FASTCALL,
     nullptr},
    {"untracked", untracked, METH_O, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

}  // namespace

py::object acyclic(const py::type& kind, std::initializer_list<py::handle> fields) {
  PyObject* const made = new_acyclic(kind.ptr(), fields.begin(), Py_ssize_t(fields.size()));
  if (made == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(made);
}

void bind_tuples(py::module_& module) {
  if (PyModule_AddFunctions(module.ptr(), methods) != 0) throw py::error_already_set();
}

}  // namespace fastconv::python
