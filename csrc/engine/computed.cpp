// Computed sources. A copy out of one is cut until the box that it touches fits a chunk; that box is then
// computed in scratch from boxes of its inputs. Nothing the size of a tensor or of an adapter is ever held.
#include <algorithm>

#include "engine/fetch.h"

namespace fastconv {
namespace {

// Boxes are not cut lower than this while they are wider. A transposed box's rows are the length of its
// writes.
constexpr int64_t kFewRows = 32, kFewTransposedRows = 128;

int64_t bytes_of(const Matrix& matrix, const Box& box) {
  return aligned(box.rows * box.columns * width_of(matrix.element));
}

// A box of a dequantized matrix is made of whole cells.
Box widened(const Matrix& matrix, const Box& box) {
  if (matrix.kind != Matrix::dequantized) return box;
  const Cell cell = matrix.code.cell;
  const int64_t top = box.row / cell.rows * cell.rows, left = box.column / cell.columns * cell.columns;
  const int64_t bottom = divided_up(box.row + box.rows, cell.rows) * cell.rows;
  const int64_t right = divided_up(box.column + box.columns, cell.columns) * cell.columns;
  return {top, bottom - top, left, right - left};
}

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

// The box of one of its inputs that a box of a matrix needs.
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

// The scratch that a box takes, with the boxes of all its inputs.
int64_t scratch_bytes(const Job& job, const Matrix& matrix, const Box& box) {
  int64_t bytes = bytes_of(matrix, box);
  for (int input = 0; input < Matrix::kInputs; ++input) {
    if (matrix.inputs[input] == Matrix::kNone) continue;
    bytes += scratch_bytes(job, job.matrix(matrix.inputs[input]), input_box(job, matrix, input, box));
  }
  return bytes;
}

// Whole rows read best. But some inputs, such as an adapter's `a`, are read again after every cut across
// them.
bool cuts_better_by_columns(const Job& job, const Matrix& matrix, const Box& box, int64_t bytes,
                            bool transposed) {
  if (box.columns <= box.rows) return false;
  const Box upper_half = widened(matrix, {box.row, box.rows / 2 + 1, box.column, box.columns});
  return box.rows <= (transposed ? kFewTransposedRows : kFewRows) ||
         scratch_bytes(job, matrix, upper_half) > bytes / 4 * 3;
}

Dequantize dequantize_step(const Job& job, const Matrix& matrix, const Box& box, const int64_t* inputs,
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

// The axis with the largest source stride among those that move along rows (or columns), or -1.
int outermost(const Copy& copy, bool along_rows) {
  int found = -1;
  for (int a = 0; a < copy.rank; ++a) {
    const Axis& axis = copy.axes[a];
    if (axis.count == 1 || axis.src == 0 || (axis.src >= kMatrixPitch) != along_rows) continue;
    if (found < 0 || axis.src > copy.axes[found].src) found = a;
  }
  return found;
}

// An offset or stride in a matrix, as one in a dense box whose rows have `pitch` bytes.
int64_t in_box(int64_t offset, int64_t pitch) {
  return offset / kMatrixPitch * pitch + offset % kMatrixPitch;
}

}  // namespace

void Fetcher::fetch_computed(int buffer, Copy copy, size_t depth, bool bypass_cache) {
  const Matrix& matrix = job_.matrix(buffer);
  const int width = width_of(matrix.element);
  const Box box = widened(matrix, box_of(copy, copy.src, &Axis::src, width));
  const int64_t result = bytes_of(matrix, box), bytes = scratch_bytes(job_, matrix, box);
  if (bytes > engine_.sizes().chunk) {
    const int rows = outermost(copy, true), columns = outermost(copy, false);
    const bool transposed = copy.axes[copy.rank - 1].src >= kMatrixPitch;
    const bool by_columns =
        rows < 0 || (columns >= 0 && cuts_better_by_columns(job_, matrix, box, bytes, transposed));
    const int axis = by_columns ? columns : rows;
    if (axis >= 0) {
      const int64_t count = copy.axes[axis].count, half = count > 64 ? count / 64 * 32 : count / 2;
      fetch_computed(buffer, sliced(copy, axis, 0, half), depth, bypass_cache);
      return fetch_computed(buffer, sliced(copy, axis, half, count - half), depth, bypass_cache);
    }
  }
  const int64_t scratch = engine_.scratch(depth, bytes), pitch = box.columns * width;
  copy.src = scratch + in_box(copy.src - box.row * kMatrixPitch - box.column * width, pitch);
  for (int a = 0; a < copy.rank; ++a) copy.axes[a].src = in_box(copy.axes[a].src, pitch);
  copy = simplified(copy);
  const bool as_it_is = copy.rank == 1 && has_dense_rows(copy) && copy.from == copy.to &&
                        copy.dst % width == 0 && copy.axes[0].count == box.rows * box.columns;
  compute(matrix, box, as_it_is ? copy.dst : scratch, scratch + result, depth);
  if (!as_it_is) engine_.run(copy, bypass_cache);
}

void Fetcher::compute(const Matrix& matrix, const Box& box, int64_t address, int64_t free, size_t depth) {
  if (matrix.kind == Matrix::gathered) return gather(matrix, box, address, depth);
  int64_t inputs[Matrix::kInputs] = {};
  for (int input = 0; input < Matrix::kInputs; ++input) {
    if (matrix.inputs[input] == Matrix::kNone) continue;
    const Matrix& source = job_.matrix(matrix.inputs[input]);
    const Box part = input_box(job_, matrix, input, box);
    inputs[input] = free;
    compute(source, part, free, free + bytes_of(source, part), depth);
    free += scratch_bytes(job_, source, part);
  }
  if (matrix.kind == Matrix::dequantized)
    return engine_.run(dequantize_step(job_, matrix, box, inputs, address), false);
  const Element from = job_.matrix(matrix.inputs[Matrix::kBase]).element;
  const int64_t rank = job_.matrix(matrix.inputs[Matrix::kB]).columns;
  engine_.run(Merge{from, matrix.element, inputs[Matrix::kBase], inputs[Matrix::kB], inputs[Matrix::kA],
                    address, box.rows, box.columns, rank, matrix.merge_scale, matrix.merge_operation},
              false);
}

void Fetcher::gather(const Matrix& matrix, const Box& box, int64_t address, size_t depth) {
  const int64_t width = width_of(matrix.element), pitch = box.columns * width;
  for (const auto& [buffer, whole] : matrix.reads) {
    const int source = buffer;
    clip(whole, box.row * kMatrixPitch, (box.row + box.rows) * kMatrixPitch, [&](const Copy& rows) {
      // Clip the axes within a row as a copy of their own, then put the row axes back in front.
      const int outer = int(std::count_if(rows.axes, rows.axes + rows.rank,
                                          [](const Axis& axis) { return axis.dst >= kMatrixPitch; }));
      Copy within{rows.src, rows.dst % kMatrixPitch, rows.from, rows.to, rows.rank - outer, {}};
      std::copy_n(rows.axes + outer, within.rank, within.axes);
      clip(simplified(within), box.column * width, (box.column + box.columns) * width,
           [&](const Copy& columns) {
             Copy part = rows;
             part.src = columns.src;
             part.dst =
                 address + (rows.dst / kMatrixPitch - box.row) * pitch + columns.dst - box.column * width;
             for (int a = 0; a < outer; ++a) part.axes[a].dst = in_box(part.axes[a].dst, pitch);
             part.rank =
                 std::min(outer + columns.rank, kMaxAxes);  // Anything cut off is an axis of one element.
             std::copy_n(columns.axes, part.rank - outer, part.axes + outer);
             fetch(source, simplified(part), depth + 1, false);
           });
    });
  }
}

}  // namespace fastconv
