// Python objects that worker threads call. Each takes the GIL only for the call, and what it raises comes out
// of the job unchanged. They hold no reference: the binding that makes one keeps its object alive.
#pragma once

#include "engine/workers.h"
#include "python/common.h"

namespace fastconv::python {

// Memory that Python may use during one call. A view that it keeps, say in a traceback, is dead afterwards.
class Views {
 public:
  Views() = default;
  Views(const Views&) = delete;
  Views& operator=(const Views&) = delete;

  ~Views() {
    for (const py::object& view : views_) {
      Py_XDECREF(PyObject_CallMethod(view.ptr(), "release", nullptr));
      PyErr_Clear();
    }
  }

  py::object of(char* data, int64_t size) {
    return views_.emplace_back(py::memoryview::from_memory(data, size));
  }

 private:
  std::vector<py::object> views_;
};

// Calls `read([(offset, memoryview, request_end), ...])`, which fills the views.
class RemoteSource final : public Source {
 public:
  RemoteSource(py::handle read, Pace how) : Source(how), read_(read) {}

  std::unique_ptr<Reader> open() const override { return std::make_unique<Calls>(read_); }

 private:
  struct Calls final : Reader {
    explicit Calls(py::handle function) : callback(function) {}

    void read(const std::vector<Range>& ranges) override {
      const py::gil_scoped_acquire locked;
      Views views;
      py::list batch;
      for (const Range& range : ranges)
        batch.append(py::make_tuple(range.offset, views.of(range.dst, range.size), range.request_end));
      callback(batch);
    }

    py::handle callback;
  };

  py::handle read_;
};

// Calls `write(offset, memoryview)`.
inline Buffer::Write writer_of(py::handle write) {
  return [write](int64_t offset, const char* data, int64_t size) {
    const py::gil_scoped_acquire locked;
    // Writable only because torch warns of any other buffer.
    write(offset, Views().of(const_cast<char*>(data), size));
  };
}

class PythonLender final : public Lender {
 public:
  explicit PythonLender(py::handle lender) : lender_(lender) {}

  char* lend(const void* key, int64_t bytes, bool pinned) override {
    const py::gil_scoped_acquire locked;
    const py::object address = lender_.attr("lend")(reinterpret_cast<uintptr_t>(key), bytes, pinned);
    return reinterpret_cast<char*>(address.cast<uintptr_t>());
  }

  void take_back_all() override {
    const py::gil_scoped_acquire locked;
    lender_.attr("take_back_all")();
  }

 private:
  py::handle lender_;
};

// Runs on the calling thread now and then, which is also when Ctrl-C is noticed.
inline Progress progress_of(py::handle callback) {
  return [callback](int64_t done) {
    const py::gil_scoped_acquire locked;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    if (!callback.is_none()) callback(done);
  };
}

}  // namespace fastconv::python
