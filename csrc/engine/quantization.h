// From a tensor that is to be quantized to the steps that do it, and the sizes of their results.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/transform.h"

namespace fastconv {

// Both throw std::invalid_argument for a name that schemes/all.h does not have. "/fp32" after the name of
// a scheme whose units are rows asks for scales in fp32.
Scheme scheme_named(const std::string& name);
Code code_named(const std::string& name);

// For a code whose words run down a column: how the transposed words are read. A word stays one cell.
std::optional<Code> transposed_code(const Code& code);

// What a weighted scheme is told of a tensor, which is a stack of matrices of `rows` rows each.
struct Importance {
  int sums;  // A matrix of the job: for each of the stack, a row with an fp32 for each column.
  std::vector<float> counts;  // What each of those rows is to be divided by. 0 makes all columns equal.
  int64_t rows;
};

// Applied to a tensor's tiles on their way out. Its rows are the tensor's.
struct Quantization {
  Scheme scheme;
  int64_t keep_begin, keep_end;
  float number;
  std::optional<Scheme> second;  // Quantizes the fp32 scales of the first, in rows of `second_row`.
  int64_t second_row;
  std::optional<Importance> importance = std::nullopt;
};

// What a Quantization makes of `count` elements of a tensor.
struct QuantizedTile {
  int64_t bytes[3];  // Of each result that the schemes have, in order: values, scales and second scales.
  int64_t between;   // The first scales, on their way to the second step; or rows of importance.
};
QuantizedTile quantized_size(const Quantization& quantization, Element element, int64_t count, int64_t row);

// A tile must be a multiple of this many elements, unless it is the tensor's last.
int64_t quantized_granule(const Quantization& quantization, int64_t row);

// The kernel steps for `count` elements at `src`.
std::vector<Quantize> quantize_steps(const Quantization& quantization, Element element, int64_t count,
                                     int64_t row, int64_t src, const int64_t* targets, int64_t between);

// Cuts a weighted step, which begins with the tensor's row `first_row`, into one for each matrix. Each comes
// with the index of its matrix, and expects that row of the sums in its share of `between`.
std::vector<std::pair<int64_t, Quantize>> steps_by_matrix(const Importance& importance, const Quantize& step,
                                                          int64_t first_row, int64_t between);

// Throws unless the scheme fits a tensor of this shape.
void check_quantization(const Quantization& quantization, Element element, int64_t count, int64_t row);

// Of non-negative fp32 numbers. Both results are the same in whatever order the numbers are added.
class ScaleSummary {
 public:
  void add(const char* numbers, int64_t count);
  float mean() const;
  float largest() const { return as_float(largest_); }

 private:
  std::array<uint64_t, 256> mantissas_{};  // Summed by exponent.
  uint32_t largest_ = 0;
  int64_t count_ = 0;
};

}  // namespace fastconv
