// Named tuples for the planner, which makes several for each of a hundred thousand tensors.
//
// Each one that Python makes is tracked by its cycle collector, whose passes then take as long as the
// planning. A library may not change the collector's settings, but it may keep its own objects out of it.
#include "python/common.h"

namespace fastconv::python {
namespace {

PyObject* acyclic(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  const bool has_class = count > 0 && PyType_Check(arguments[0]);
  auto* const kind = has_class ? reinterpret_cast<PyTypeObject*>(arguments[0]) : nullptr;
  if (kind == nullptr || kind->tp_base != &PyTuple_Type) {
    PyErr_SetString(PyExc_TypeError, "expected a named tuple's class, and its fields");
    return nullptr;
  }
  PyObject* const made = kind->tp_alloc(kind, count - 1);
  if (made == nullptr) return nullptr;
#if PY_VERSION_HEX >= 0x030e0000
  reinterpret_cast<PyTupleObject*>(made)->ob_hash = -1;  // Not computed yet.
#endif
  for (Py_ssize_t field = 1; field < count; ++field) {
    Py_INCREF(arguments[field]);
    PyTuple_SET_ITEM(made, field - 1, arguments[field]);
  }
  PyObject_GC_UnTrack(made);
  return made;
}

// Bound without pybind11, whose dispatch would cost more than the work.
PyMethodDef methods[] = {
    {"acyclic", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(acyclic)), METH_FASTCALL, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

}  // namespace

void bind_tuples(py::module_& module) {
  if (PyModule_AddFunctions(module.ptr(), methods) != 0) throw py::error_already_set();
}

}  // namespace fastconv::python
