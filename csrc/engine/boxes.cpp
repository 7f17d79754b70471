#include "engine/boxes.h"

#include <algorithm>

namespace fastconv {
namespace {

// The scales that serve a box of a dequantized matrix.
Box scales_box(const Job& job, const Matrix& matrix, const Box& box) {
  const Extent block = matrix.block;
  const int64_t last_row = box.row + box.rows - 1, run_on = block.rows ? 0 : matrix.columns;
  const int64_t first = (box.row * run_on + box.column) / block.columns;
  const int64_t columns = (last_row * run_on + box.column + box.columns - 1) / block.columns - first + 1;
  if (run_on) return {0, 1, first, columns};
  if (matrix.inputs[Matrix::kGroups] != Matrix::kNone)
    return {0, job.matrix(matrix.inputs[Matrix::kScales]).rows, first, columns};
  return {box.row / block.rows, last_row / block.rows - box.row / block.rows + 1, first, columns};
}

Dequantize dequantize_step(const Job& job, const Matrix& matrix, const Box& box, const InputAddresses& inputs,
                           int64_t address) {
  Dequantize step{};
  step.code = matrix.code;
  step.to = matrix.element;
  step.codes = inputs[Matrix::kCodes];
  step.scales = inputs[Matrix::kScales];
  step.zeros = inputs[Matrix::kZeros];
  step.groups = inputs[Matrix::kGroups];
  step.table = inputs[Matrix::kTable];
  step.dst = address;
  step.rows = box.rows;
  step.columns = box.columns;
  step.run_on = matrix.block.rows ? 0 : matrix.columns;
  step.block = {std::max<int64_t>(matrix.block.rows, 1), matrix.block.columns};
  step.before = {box.row % step.block.rows, (box.row * step.run_on + box.column) % step.block.columns};
  const Box scales = scales_box(job, matrix, box);
  step.grid = {scales.rows, scales.columns};
  step.formula = matrix.formula;
  return step;
}

}  // namespace

int64_t bytes_of(const Matrix& matrix, const Box& box) {
  return aligned(box.rows * box.columns * width_of(matrix.element));
}

Box widened(const Matrix& matrix, const Box& box) {
  if (matrix.kind != Matrix::dequantized) return box;
  const Cell cell = matrix.code.cell;
  const int64_t top = box.row / cell.rows * cell.rows, left = box.column / cell.columns * cell.columns;
  const int64_t bottom = divided_up(box.row + box.rows, cell.rows) * cell.rows;
  const int64_t right = divided_up(box.column + box.columns, cell.columns) * cell.columns;
  return {top, bottom - top, left, right - left};
}

Box input_box(const Job& job, const Matrix& matrix, int input, const Box& box) {
  const Matrix& source = job.matrix(matrix.inputs[input]);
  if (matrix.kind == Matrix::merged) {
    if (input == Matrix::kB) return {box.row, box.rows, 0, source.columns};
    return input == Matrix::kA ? Box{0, source.rows, box.column, box.columns} : box;
  }
  if (input == Matrix::kCodes) {
    const Cell cell = matrix.code.cell;
    const int64_t words = cell.bytes / width_of(source.element);
    return {box.row / cell.rows, box.rows / cell.rows, box.column / cell.columns * words,
            box.columns / cell.columns * words};
  }
  if (input == Matrix::kGroups) return {box.row, box.rows, 0, 1};
  return input == Matrix::kTable ? Box{0, 1, 0, source.columns} : scales_box(job, matrix, box);
}

int64_t in_box(int64_t offset, int64_t pitch) {
  return offset / kMatrixPitch * pitch + offset % kMatrixPitch;
}

std::vector<Read> reads_of(const Matrix& matrix, const Box& box) {
  const int64_t width = width_of(matrix.element), pitch = box.columns * width;
  std::vector<Read> reads;
  for (const Read& read : matrix.reads) {
    clip(read.copy, box.row * kMatrixPitch, (box.row + box.rows) * kMatrixPitch, [&](const Copy& rows) {
      // Clip the axes within a row as a copy of their own, then put the row axes back in front.
      const int outer = int(std::count_if(rows.axes, rows.axes + rows.rank,
                                          [](const Axis& axis) { return axis.dst >= kMatrixPitch; }));
      Copy within{rows.src, rows.dst % kMatrixPitch, rows.from, rows.to, rows.rank - outer, {}};
      std::copy_n(rows.axes + outer, within.rank, within.axes);
      clip(simplified(within), box.column * width, (box.column + box.columns) * width,
           [&](const Copy& columns) {
             Copy part = rows;
             part.src = columns.src;
             part.dst = (rows.dst / kMatrixPitch - box.row) * pitch + columns.dst - box.column * width;
             for (int a = 0; a < outer; ++a) part.axes[a].dst = in_box(part.axes[a].dst, pitch);
             part.rank =
                 std::min(outer + columns.rank, kMaxAxes);  // Anything cut off is an axis of one element.
             std::copy_n(columns.axes, part.rank - outer, part.axes + outer);
             reads.push_back({read.buffer, simplified(part)});
           });
    });
  }
  return reads;
}

Step step_for(const Job& job, const Matrix& matrix, const Box& box, const InputAddresses& inputs,
              int64_t address) {
  if (matrix.kind == Matrix::dequantized) return dequantize_step(job, matrix, box, inputs, address);
  const Element from = job.matrix(matrix.inputs[Matrix::kBase]).element;
  const int64_t rank = job.matrix(matrix.inputs[Matrix::kB]).columns;
  return Merge{from,
               matrix.element,
               inputs[Matrix::kBase],
               inputs[Matrix::kB],
               inputs[Matrix::kA],
               address,
               box.rows,
               box.columns,
               rank,
               matrix.merge_scale,
               matrix.merge_operation};
}

}  // namespace fastconv
