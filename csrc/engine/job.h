// A job is a plan in native form: buffers, and dense tensors that are assembled from copies out of them.
//
// Tensors are made tile by tile, so memory depends on neither the model nor its largest tensor.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/copy.h"
#include "engine/quantization.h"
#include "host/source.h"

namespace fastconv {

struct Read {
  int buffer;
  Copy copy;  // Its destination counts from the start of the tensor or matrix.
};

// Matrix rows lie this far apart, so any offset or stride tells its row from its column.
constexpr int64_t kMatrixPitch = int64_t(1) << 32;

// A source that is stored nowhere. Copies address it like any buffer, and the box that they need is computed.
struct Matrix {
  enum Kind { gathered, dequantized, merged } kind;
  Element element;
  int64_t rows, columns;
  std::vector<Read> reads = {};  // Of a gathered matrix.

  // Other matrices, or kNone. The first holds nearly all of the bytes.
  enum DequantizedInput { kCodes, kScales, kZeros, kGroups, kTable, kInputs };
  enum MergedInput { kBase, kB, kA };
  static constexpr int kNone = -1;
  std::array<int, kInputs> inputs = {kNone, kNone, kNone, kNone, kNone};

  Code code = {};
  Extent block = {};  // No rows: blocks run on from row to row, and the scales are one row.
  Formula formula = {};
  float merge_scale = 0;
  Merge::Operation merge_operation = Merge::add;

  // The transposed matrix, if that can be decoded from transposed codes. They are fewer bytes to transpose.
  int transposed = kNone;
};

// Python keeps memory alive for as long as the job.
struct Buffer {
  using Write = std::function<void(int64_t offset, const char* data, int64_t size)>;

  enum Kind {
    host,      // Memory at `address`, to read or to write.
    device,    // The same on a GPU.
    stored,    // A `source` to read.
    computed,  // A `matrix` to read.
    file,      // A file at `path`, to write.
    foreign,   // Whatever `write` writes to.
  } kind;
  int64_t size;
  int64_t address = 0;
  std::string path = {};
  std::shared_ptr<const Matrix> matrix = nullptr;
  std::shared_ptr<const Source> source = nullptr;
  Write write = nullptr;
};

struct Target {
  int buffer;
  int64_t offset;
  // For memory that is not dense: the copy that would make it so.
  std::shared_ptr<const Copy> layout = nullptr;
};

struct Tensor {
  Element element;
  int64_t count;
  int64_t row;  // Tiles end on multiples of this many elements where they can.
  std::vector<Read> reads;
  std::optional<Quantization> quantization;
  std::vector<Target> targets;  // The tensor; or its values, scales and any second scales. None if only read.
};

// Everything is checked as it is added, so nothing that runs a job checks again.
class Job {
 public:
  int add_buffer(Buffer buffer);
  int add_matrix(Matrix matrix);
  void add_tensor(Tensor tensor);

  const std::vector<Buffer>& buffers() const { return buffers_; }
  const std::vector<Tensor>& tensors() const { return tensors_; }
  const Matrix& matrix(int buffer) const;

 private:
  void check_reads(const std::vector<Read>& reads, int64_t count) const;
  void check_target(const Target& target, int64_t bytes) const;
  bool has_input(const Matrix& matrix, int input, Extent shape, Element element) const;
  void check_dequantized(const Matrix& matrix) const;
  int add_checked(Matrix matrix);
  int add_transposed(Matrix dequantized);

  std::vector<Buffer> buffers_;
  std::vector<Tensor> tensors_;
};

// The rows and columns that one side of a copy touches in a matrix.
struct Box {
  int64_t row, rows, column, columns;
};
Box box_of(const Copy& copy, int64_t start, int64_t Axis::* side, int width);

// One side of a copy, as it lies in the transposed matrix.
Copy in_transposed(Copy copy, int64_t Copy::* start, int64_t Axis::* side, int width);

}  // namespace fastconv
