// Which box of each input a box of a computed matrix needs, and the step that makes it from them.
#pragma once

#include "engine/engine.h"

namespace fastconv {

using InputAddresses = std::array<int64_t, Matrix::kInputs>;  // Of dense boxes. 0 for an absent input.

// The room that a box takes when it is dense.
int64_t bytes_of(const Matrix& matrix, const Box& box);

// A box of a dequantized matrix is made of whole cells.
Box widened(const Matrix& matrix, const Box& box);

// The box of one of its inputs that a box of a matrix needs.
Box input_box(const Job& job, const Matrix& matrix, int input, const Box& box);

// An offset or stride in a matrix, as one in a dense box whose rows have `pitch` bytes.
int64_t in_box(int64_t offset, int64_t pitch);

// The copies that make a box of a gathered matrix. Their destinations count from the start of the dense box.
std::vector<Read> reads_of(const Matrix& matrix, const Box& box);

// The step that puts a box of a dequantized or merged matrix, dense, at `address`.
Step step_for(const Job& job, const Matrix& matrix, const Box& box, const InputAddresses& inputs,
              int64_t address);

}  // namespace fastconv
