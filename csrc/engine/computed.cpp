// Computed sources. A copy out of one is cut until the box that it touches fits a chunk; that box is then
// computed in scratch from boxes of its inputs. Nothing the size of a tensor or of an adapter is ever held.
#include <algorithm>

#include "engine/fetch.h"

namespace fastconv {
namespace {

constexpr int64_t kFewRows = 32;

int64_t bytes_of(const Matrix& matrix, const Box& box) {
  return aligned(box.rows * box.columns * width_of(matrix.element));
}

// Two 4-bit codes share a byte, so their boxes start and end on even columns.
Box widened(const Matrix& matrix, Box box) {
  if (matrix.kind != Matrix::dequantized || codes_per_byte(matrix.code) == 1) return box;
  return {box.row, box.rows, box.column / 2 * 2, (box.column % 2 + box.columns + 1) / 2 * 2};
}

// The boxes of its inputs that a box of a matrix needs.
std::vector<Box> input_boxes(const Job& job, const Matrix& matrix, const Box& box) {
  if (matrix.kind == Matrix::gathered) return {};
  if (matrix.kind == Matrix::merged) {
    const int64_t rank = job.matrix(matrix.inputs[1]).columns;
    return {box, {box.row, box.rows, 0, rank}, {0, rank, box.column, box.columns}};
  }
  const int64_t per_byte = codes_per_byte(matrix.code), down = matrix.block_rows,
                across = matrix.block_columns;
  const int64_t pitch = down ? 0 : matrix.columns, last_row = box.row + box.rows - 1;
  const int64_t first = (box.row * pitch + box.column) / across,
                last = (last_row * pitch + box.column + box.columns - 1) / across;
  std::vector<Box> boxes{
      {box.row, box.rows, box.column / per_byte, box.columns / per_byte},
      {down ? box.row / down : 0, down ? last_row / down - box.row / down + 1 : 1, first, last - first + 1}};
  if (matrix.code >= Code::table4) boxes.push_back({0, 1, 0, job.matrix(matrix.inputs[2]).columns});
  return boxes;
}

int64_t input_bytes(const Job& job, const Matrix& matrix, const Box& box) {
  int64_t bytes = 0;
  const std::vector<Box> boxes = input_boxes(job, matrix, box);
  for (size_t i = 0; i < boxes.size(); ++i) {
    const Matrix& input = job.matrix(matrix.inputs[i]);
    bytes += bytes_of(input, boxes[i]) + input_bytes(job, input, boxes[i]);
  }
  return bytes;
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
  const int64_t result = bytes_of(matrix, box), bytes = result + input_bytes(job_, matrix, box);
  if (bytes > engine_.sizes().chunk) {
    // Whole rows read best, but every cut across them reads an adapter's `a` again.
    const int rows = outermost(copy, true), columns = outermost(copy, false);
    const int axis =
        rows < 0 || (columns >= 0 && box.rows <= kFewRows && box.columns > box.rows) ? columns : rows;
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
  const std::vector<Box> boxes = input_boxes(job_, matrix, box);
  int64_t inputs[3] = {};
  for (size_t i = 0; i < boxes.size(); ++i) {
    const Matrix& input = job_.matrix(matrix.inputs[i]);
    inputs[i] = free;
    free += bytes_of(input, boxes[i]);
    compute(input, boxes[i], inputs[i], free, depth);
    free += input_bytes(job_, input, boxes[i]);
  }
  if (matrix.kind == Matrix::merged) {
    const Element from = job_.matrix(matrix.inputs[0]).element;
    return engine_.run(Merge{from, matrix.element, inputs[0], inputs[1], inputs[2], address, box.rows,
                             box.columns, boxes[1].columns, matrix.number},
                       false);
  }
  const bool flat = matrix.block_rows == 0;
  const int64_t flat_pitch = flat ? matrix.columns : 0, down = flat ? 1 : matrix.block_rows;
  engine_.run(
      Dequantize{matrix.code, matrix.element, inputs[0], inputs[1], inputs[2], address, box.rows, box.columns,
                 box.row % down, (box.row * flat_pitch + box.column) % matrix.block_columns, down,
                 matrix.block_columns, flat ? 0 : boxes[1].columns, flat_pitch, matrix.number},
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
