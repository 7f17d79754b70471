#include "engine/job.h"

#include <algorithm>

#include "core/errors.h"

namespace fastconv {
namespace {

void check_box(const Copy& copy, int64_t start, int64_t Axis::* side, Element element, const Matrix& matrix) {
  const int width = width_of(element);
  require(element == matrix.element && start % width == 0, "a copy does not fit its matrix");
  for (int a = 0; a < copy.rank; ++a) {
    const int64_t stride = copy.axes[a].*side;
    require(stride % (stride < kMatrixPitch ? width : kMatrixPitch) == 0, "a copy does not fit its matrix");
  }
  const Box box = box_of(copy, start, side, width);
  require(box.row + box.rows <= matrix.rows && box.column + box.columns <= matrix.columns,
          "a copy leaves its matrix");
}

}  // namespace

Box box_of(const Copy& copy, int64_t start, int64_t Axis::* side, int width) {
  Box box{start / kMatrixPitch, 1, start % kMatrixPitch / width, 1};
  for (int a = 0; a < copy.rank; ++a) {
    const int64_t stride = copy.axes[a].*side;
    box.rows += (copy.axes[a].count - 1) * (stride / kMatrixPitch);
    box.columns += (copy.axes[a].count - 1) * (stride % kMatrixPitch / width);
  }
  return box;
}

Copy in_transposed(Copy copy, int64_t Copy::* start, int64_t Axis::* side, int width) {
  const auto transposed = [&](int64_t offset) {
    return offset % kMatrixPitch / width * kMatrixPitch + offset / kMatrixPitch * width;
  };
  copy.*start = transposed(copy.*start);
  for (int a = 0; a < copy.rank; ++a) copy.axes[a].*side = transposed(copy.axes[a].*side);
  std::stable_sort(copy.axes, copy.axes + copy.rank,
                   [](const Axis& a, const Axis& b) { return a.dst > b.dst; });
  return simplified(copy);
}

int Job::add_buffer(Buffer buffer) {
  buffers_.push_back(std::move(buffer));
  return int(buffers_.size()) - 1;
}

const Matrix& Job::matrix(int buffer) const {
  require(buffer >= 0 && size_t(buffer) < buffers_.size() && buffers_[buffer].matrix,
          "a buffer is not a matrix");
  return *buffers_[buffer].matrix;
}

void Job::check_reads(const std::vector<Read>& reads, int64_t count) const {
  for (const auto& [buffer, copy] : reads) {
    if (buffers_.at(buffer).matrix) check_box(copy, copy.src, &Axis::src, copy.from, matrix(buffer));
    count -= element_count(copy);
  }
  require(count == 0, "the copies do not cover their tensor");
}

bool Job::has_input(const Matrix& added, int input, Extent shape, Element element) const {
  const Matrix& other = matrix(added.inputs[input]);
  return other.rows == shape.rows && other.columns == shape.columns && other.element == element;
}

void Job::check_dequantized(const Matrix& added) const {
  const auto has = [&](int input) { return added.inputs[input] != Matrix::kNone; };
  const Cell cell = added.code.cell;
  const Element word = matrix(added.inputs[Matrix::kCodes]).element;
  const Extent codes{added.rows / cell.rows, added.columns / cell.columns * cell.bytes / width_of(word)};
  require(is_float(added.element) && added.rows % cell.rows == 0 && added.columns % cell.columns == 0 &&
              cell.bytes % width_of(word) == 0 && has_input(added, Matrix::kCodes, codes, word),
          "codes do not fit their matrix");
  const int entries = added.code.table_size;
  require(entries ? has_input(added, Matrix::kTable, {1, entries}, Element::f32) : !has(Matrix::kTable),
          "a table does not fit its code");

  const Extent block = added.block;
  require(block.rows >= 0 && block.rows < 1 << 30 && block.columns > 0 && block.columns < 1 << 30,
          "bad blocks");
  if (!has(Matrix::kScales))
    return require(!has(Matrix::kZeros) && !has(Matrix::kGroups), "scales are missing");
  Extent grid{1, divided_up(added.rows * added.columns, block.columns)};
  if (block.rows) grid = {divided_up(added.rows, block.rows), divided_up(added.columns, block.columns)};
  if (has(Matrix::kGroups)) {
    require(block.rows && has_input(added, Matrix::kGroups, {added.rows, 1}, Element::raw4),
            "groups do not fit their matrix");
    grid.rows = matrix(added.inputs[Matrix::kScales]).rows;
  }
  require(has_input(added, Matrix::kScales, grid, Element::f32), "scales do not fit their matrix");
  require(!has(Matrix::kZeros) || has_input(added, Matrix::kZeros, grid, Element::f32),
          "zero points do not fit their scales");
}

int Job::add_matrix(Matrix added) {
  require(added.rows > 0 && added.rows <= 1 << 24 && added.columns > 0 && added.columns < 1 << 28,
          "a matrix is too large");
  for (const int input : added.inputs)
    require(input == Matrix::kNone || matrix(input).kind == Matrix::gathered, "an input must be gathered");
  if (added.kind == Matrix::gathered) {
    check_reads(added.reads, added.rows * added.columns);
    for (const Read& read : added.reads) check_box(read.copy, read.copy.dst, &Axis::dst, read.copy.to, added);
  } else if (added.kind == Matrix::merged) {
    const Element base = matrix(added.inputs[Matrix::kBase]).element;
    const int64_t rank = matrix(added.inputs[Matrix::kB]).columns;
    require(is_float(base) && is_float(added.element) &&
                has_input(added, Matrix::kBase, {added.rows, added.columns}, base) &&
                has_input(added, Matrix::kB, {added.rows, rank}, Element::f32) &&
                has_input(added, Matrix::kA, {rank, added.columns}, Element::f32),
            "an adapter does not fit its matrix");
  } else {
    check_dequantized(added);
    added.transposed = add_transposed(added);
  }
  return add_checked(std::move(added));
}

int Job::add_checked(Matrix added) {
  const int64_t size = added.rows * kMatrixPitch;
  return add_buffer({Buffer::computed, size, 0, {}, std::make_shared<Matrix>(std::move(added))});
}

// Returns kNone where there is no such way. Scales that `groups` choose for each row would differ along one.
int Job::add_transposed(Matrix added) {
  const std::optional<Code> code = transposed_code(added.code);
  if (!code || added.block.rows == 0 || added.inputs[Matrix::kGroups] != Matrix::kNone) return Matrix::kNone;
  if (width_of(matrix(added.inputs[Matrix::kCodes]).element) != code->cell.bytes) return Matrix::kNone;
  for (const int input : {Matrix::kCodes, Matrix::kScales, Matrix::kZeros}) {
    if (added.inputs[input] == Matrix::kNone) continue;
    Matrix source = matrix(added.inputs[input]);
    std::swap(source.rows, source.columns);
    for (Read& read : source.reads)
      read.copy = in_transposed(read.copy, &Copy::dst, &Axis::dst, width_of(source.element));
    added.inputs[input] = add_checked(std::move(source));
  }
  added.code = *code;
  std::swap(added.rows, added.columns);
  std::swap(added.block.rows, added.block.columns);
  return add_checked(std::move(added));
}

void Job::check_target(const Target& target, int64_t bytes) const {
  const Buffer& buffer = buffers_.at(target.buffer);
  require(buffer.kind != Buffer::stored && buffer.kind != Buffer::computed, "a target cannot be written");
  if (target.layout) {
    require(buffer.kind == Buffer::host || buffer.kind == Buffer::device, "only memory can have strides");
    require(element_count(*target.layout) * width_of(target.layout->to) == bytes &&
                dst_span(*target.layout) == bytes,
            "a tensor does not fit its target");
    bytes = src_span(*target.layout);
  }
  require(target.offset >= 0 && target.offset <= buffer.size - bytes, "a tensor leaves its target");
}

void Job::add_tensor(Tensor tensor) {
  check_reads(tensor.reads, tensor.count);
  require(tensor.row >= 1, "a tensor has empty rows");
  QuantizedTile size{{tensor.count * width_of(tensor.element), 0, 0}, 0};
  if (tensor.quantization) {
    check_quantization(*tensor.quantization, tensor.element, tensor.count, tensor.row);
    if (const auto& importance = tensor.quantization->importance) {
      const Matrix& sums = matrix(importance->sums);
      require(sums.element == Element::f32 && sums.rows == int64_t(importance->counts.size()) &&
                  sums.columns == tensor.row,
              "an importance does not fit its tensor");
    }
    size = quantized_size(*tensor.quantization, tensor.element, tensor.count, tensor.row);
  }
  const size_t parts = 1 + (size.bytes[1] > 0) + (size.bytes[2] > 0);
  require(tensor.targets.empty() || tensor.targets.size() == parts,
          "a tensor has the wrong number of targets");
  for (size_t part = 0; part < tensor.targets.size(); ++part)
    check_target(tensor.targets[part], size.bytes[part]);
  tensors_.push_back(std::move(tensor));
}

}  // namespace fastconv
