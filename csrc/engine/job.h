// A job is a plan in native form: buffers, and dense tensors that are assembled from copies out of them.
//
// Tensors are made tile by tile, so memory depends on neither the model nor its largest tensor.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/copy.h"
#include "core/transform.h"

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
  std::vector<Read> reads;  // Of a gathered matrix.
  int inputs[3];            // Other matrices: codes, scales and any table; or base, b and a.
  Code code;
  int64_t block_rows, block_columns;  // No block_rows: blocks run on from row to row, and scales are one row.
  float number;                       // A dequantizer's offset, or a merge's scale.
};

// Python keeps memory alive for as long as the job.
struct Buffer {
  enum Kind { file, host, device, computed } kind;
  int64_t size;
  int64_t address = 0;
  std::string path = {};
  std::shared_ptr<const Matrix> matrix = nullptr;
};

struct Target {
  int buffer;
  int64_t offset;
};

// Applied to a tensor's tiles on their way out. Its rows are the tensor's.
struct Quantization {
  Scheme scheme;  // `nested` stands for NF4 followed by it.
  int64_t keep_begin, keep_end;
  float offset;
};

struct Tensor {
  Element element;
  int64_t count;
  int64_t row;  // Tiles end on multiples of this many elements where they can.
  std::vector<Read> reads;
  std::optional<Quantization> quantization;
  std::vector<Target> targets;  // The tensor; or its values, scales and any second scales. None if only read.
};

// What a Quantization makes of `count` elements of a tensor.
struct QuantizedTile {
  int64_t bytes[3];  // Of each target.
  int64_t between;   // NF4's scales, on their way to the second step.
};
QuantizedTile quantized_size(const Quantization& quantization, Element element, int64_t count, int64_t row);

// A tile must be a multiple of this many elements, unless it is the tensor's last.
int64_t quantized_granule(const Quantization& quantization, int64_t row);

// The kernel steps for `count` elements at `src`.
std::vector<Quantize> quantize_steps(const Quantization& quantization, Element element, int64_t count,
                                     int64_t row, int64_t src, const int64_t* targets, int64_t between);

// Throws unless the scheme fits a tensor of this shape.
void check_quantization(const Quantization& quantization, Element element, int64_t count, int64_t row);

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

  std::vector<Buffer> buffers_;
  std::vector<Tensor> tensors_;
};

// The rows and columns that one side of a copy touches in a matrix.
struct Box {
  int64_t row, rows, column, columns;
};
Box box_of(const Copy& copy, int64_t start, int64_t Axis::* side, int width);

}  // namespace fastconv
