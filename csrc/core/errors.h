// Failures that reach Python as exceptions of their own. A bad descriptor is std::invalid_argument.
#pragma once

#include <stdexcept>
#include <string>

namespace fastconv {

// A system call on a file failed.
struct FileError : std::runtime_error {
  FileError(int error_number, const std::string& path) : std::runtime_error(path), code(error_number) {}
  int code;
};

// A source file ends before the bytes that its header promised. what() is the path.
struct ShortFile : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A source's path names another file than the one whose header was read. what() is the path.
struct ReplacedFile : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The system would not start another thread.
struct NoThread : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A kernel reported `Fault` bits for a tensor.
struct BadValue : std::runtime_error {
  BadValue(size_t tensor_index, unsigned fault_bits)
      : std::runtime_error("bad value"), tensor(tensor_index), faults(fault_bits) {}
  size_t tensor;
  unsigned faults;
};

struct CudaError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

}  // namespace fastconv
