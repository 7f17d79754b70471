#include "engine/job.h"

#include "core/errors.h"

namespace fastconv {
namespace {

int64_t divided_up(int64_t count, int64_t by) { return (count + by - 1) / by; }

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

// The first step, without its addresses.
Quantize first_step(const Quantization& quantization, Element element, int64_t count, int64_t row) {
  const Scheme scheme = quantization.scheme == Scheme::nested ? Scheme::nf4 : quantization.scheme;
  const UnitShape unit = shape_of(scheme);
  if (unit.value_bits == 4)
    return {scheme, element, 0, 0, 0, count / unit.columns, unit.columns, 0, unit.columns, 0};
  return {scheme, element, 0, 0, 0, count / row, row, quantization.keep_begin, quantization.keep_end, 0};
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

QuantizedTile quantized_size(const Quantization& quantization, Element element, int64_t count, int64_t row) {
  const Quantize step = first_step(quantization, element, count, row);
  const int64_t values = value_bytes(step, step.rows), scales = scale_bytes(step, step.rows);
  if (quantization.scheme != Scheme::nested) return {{values, scales, 0}, 0};
  return {{values, step.rows, 4 * divided_up(step.rows, shape_of(Scheme::nested).columns)}, scales};
}

int64_t quantized_granule(const Quantization& quantization, int64_t row) {
  const UnitShape unit = shape_of(quantization.scheme);
  if (quantization.scheme == Scheme::nested) return unit.columns * shape_of(Scheme::nf4).columns;
  return unit.value_bits == 4 ? unit.columns : unit.rows * row;
}

std::vector<Quantize> quantize_steps(const Quantization& quantization, Element element, int64_t count,
                                     int64_t row, int64_t src, const int64_t* targets, int64_t between) {
  const bool twice = quantization.scheme == Scheme::nested;
  Quantize first = first_step(quantization, element, count, row);
  first.src = src;
  first.values = targets[0];
  first.scales = twice ? between : targets[1];
  std::vector<Quantize> steps{first};
  if (!twice) return steps;
  const int64_t unit = shape_of(Scheme::nested).columns, whole = first.rows / unit, rest = first.rows % unit;
  const Quantize second{Scheme::nested, Element::f32, between, targets[1], targets[2],
                        whole,          unit,         0,       unit,       quantization.offset};
  if (whole) steps.push_back(second);
  if (rest) {
    steps.push_back(rows_of(second, whole, 1));
    steps.back().columns = steps.back().keep_end = rest;
  }
  return steps;
}

void check_quantization(const Quantization& quantization, Element element, int64_t count, int64_t row) {
  const UnitShape unit = shape_of(quantization.scheme == Scheme::nested ? Scheme::nf4 : quantization.scheme);
  require(is_float(element) && count > 0 && row > 0 && count % row == 0 && count / row % unit.rows == 0,
          "a tensor does not fit its scheme");
  const bool whole = quantization.keep_begin == 0 && quantization.keep_end == row;
  const bool inside = 0 <= quantization.keep_begin && quantization.keep_begin < quantization.keep_end &&
                      quantization.keep_end <= row;
  require(unit.columns ? whole && row % unit.columns == 0 : inside, "a tensor does not fit its scheme");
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

int Job::add_matrix(Matrix added) {
  require(added.rows > 0 && added.rows <= 1 << 24 && added.columns > 0 && added.columns < 1 << 28,
          "a matrix is too large");
  const auto is = [&](int input, int64_t rows, int64_t columns, Element element) {
    const Matrix& other = matrix(added.inputs[input]);
    return other.rows == rows && other.columns == columns && other.element == element;
  };
  if (added.kind == Matrix::gathered) {
    check_reads(added.reads, added.rows * added.columns);
    for (const Read& read : added.reads) check_box(read.copy, read.copy.dst, &Axis::dst, read.copy.to, added);
  } else if (added.kind == Matrix::merged) {
    const Element base = matrix(added.inputs[0]).element;
    const int64_t rank = matrix(added.inputs[1]).columns;
    require(is_float(base) && is_float(added.element) && is(0, added.rows, added.columns, base) &&
                is(1, added.rows, rank, Element::f32) && is(2, rank, added.columns, Element::f32),
            "an adapter does not fit its matrix");
  } else {
    const int per_byte = codes_per_byte(added.code);
    const int64_t down = added.block_rows, across = added.block_columns;
    require(down >= 0 && down < 1 << 30 && across > 0 && across < 1 << 30 &&
                (added.columns | across) % per_byte == 0,
            "bad blocks");
    const bool scales =
        down ? is(1, divided_up(added.rows, down), divided_up(added.columns, across), Element::f32)
             : is(1, 1, divided_up(added.rows * added.columns, across), Element::f32);
    const bool table =
        added.code < Code::table4 || is(2, 1, added.code == Code::table4 ? 16 : 256, Element::f32);
    require(is_float(added.element) && is(0, added.rows, added.columns / per_byte, Element::raw1) && scales &&
                table,
            "codes and scales do not fit their matrix");
  }
  return add_buffer({Buffer::computed, added.rows * kMatrixPitch, 0, {}, std::make_shared<Matrix>(added)});
}

void Job::add_tensor(Tensor tensor) {
  check_reads(tensor.reads, tensor.count);
  require(tensor.row >= 1, "a tensor has empty rows");
  QuantizedTile size{{tensor.count * width_of(tensor.element), 0, 0}, 0};
  if (tensor.quantization) {
    check_quantization(*tensor.quantization, tensor.element, tensor.count, tensor.row);
    size = quantized_size(*tensor.quantization, tensor.element, tensor.count, tensor.row);
  }
  const size_t parts = 1 + (size.bytes[1] > 0) + (size.bytes[2] > 0);
  require(tensor.targets.empty() || tensor.targets.size() == parts,
          "a tensor has the wrong number of targets");
  for (size_t part = 0; part < tensor.targets.size(); ++part) {
    const Buffer& buffer = buffers_.at(tensor.targets[part].buffer);
    const int64_t offset = tensor.targets[part].offset;
    require(!buffer.matrix && offset >= 0 && offset <= buffer.size - size.bytes[part],
            "a tensor leaves its target");
  }
  tensors_.push_back(std::move(tensor));
}

}  // namespace fastconv
