#include "engine/quantization.h"

#include <algorithm>
#include <cmath>

#include "core/errors.h"
#include "schemes/all.h"

namespace fastconv {
namespace {

template <class... Members>
int index_of(List<Members...>, const std::string& name) {
  const char* const names[] = {Members::kName...};
  const auto found = std::find(std::begin(names), std::end(names), name);
  if (found == std::end(names)) throw std::invalid_argument("there is no kernel for " + name);
  return int(found - names);
}

bool is_stretch(Extent unit) { return unit.rows == 1 && unit.columns > 0; }

// The first step, without its addresses.
Quantize first_step(const Quantization& quantization, Element element, int64_t count, int64_t row) {
  Quantize step{};
  step.scheme = quantization.scheme;
  step.element = element;
  step.number = quantization.number;
  const bool reshaped = is_stretch(step.scheme.unit) && !step.scheme.weighted;
  step.columns = reshaped ? step.scheme.unit.columns : row;
  step.rows = count / step.columns;
  step.keep_begin = quantization.keep_begin;
  step.keep_end = reshaped ? step.columns : quantization.keep_end;
  return step;
}

// The second step for all of the first one's scales, if they were to fill its last row.
Quantize second_step(const Quantization& quantization, int64_t scales) {
  Quantize step{};
  step.scheme = *quantization.second;
  step.element = Element::f32;
  step.number = quantization.number;
  step.columns = step.keep_end = quantization.second_row;
  step.rows = divided_up(scales, step.columns);
  return step;
}

}  // namespace

Scheme scheme_named(const std::string& name) {
  const std::string plain = name.substr(0, name.rfind("/fp32"));
  Scheme scheme{index_of(Schemes{}, plain), {}, {}, 0, false};
  with_member(Schemes{}, scheme.index, [&](auto found) {
    scheme = {scheme.index, found.kUnit, found.kCell, found.kScaleBytes, found.kWeighted};
  });
  if (plain != name && scheme.scale_bytes != 4) {
    require(scheme.scale_bytes == kLikeWeights && scheme.unit.columns == 0, "these scales cannot be fp32");
    scheme.scale_bytes = 4;
  }
  return scheme;
}

Code code_named(const std::string& name) {
  Code code{index_of(Codes{}, name), {}, 0};
  with_member(Codes{}, code.index, [&](auto found) { code = {code.index, found.kCell, found.kTableSize}; });
  return code;
}

std::optional<Code> transposed_code(const Code& code) {
  std::optional<Code> transposed;
  with_member(Codes{}, code.index, [&](auto found) {
    using C = decltype(found);
    if constexpr (C::kCell.rows > 1) {
      transposed = code_named(C::Across::kName);
      transposed->cell = {1, C::kCell.rows, C::kCell.bytes};
    }
  });
  return transposed;
}

QuantizedTile quantized_size(const Quantization& quantization, Element element, int64_t count, int64_t row) {
  const Quantize first = first_step(quantization, element, count, row);
  const int64_t values = value_bytes(first, first.rows), scales = scale_bytes(first, first.rows);
  if (first.scheme.cell.bytes == 0) return {{scales, 0, 0}, 0};
  if (const auto& importance = quantization.importance) {
    const int64_t matrices = divided_up(first.rows, importance->rows) + 1;
    return {{values, 0, 0}, matrices * row * int64_t(sizeof(float))};
  }
  if (!quantization.second) return {{values, scales, 0}, 0};
  const Quantize second = second_step(quantization, first.rows);
  return {{values, first.rows, scale_bytes(second, second.rows)}, scales};
}

int64_t quantized_granule(const Quantization& quantization, int64_t row) {
  const Extent unit = quantization.scheme.unit;
  if (quantization.second) return unit.columns * quantization.second_row;
  return is_stretch(unit) && !quantization.scheme.weighted ? unit.columns : unit.rows * row;
}

std::vector<Quantize> quantize_steps(const Quantization& quantization, Element element, int64_t count,
                                     int64_t row, int64_t src, const int64_t* targets, int64_t between) {
  Quantize first = first_step(quantization, element, count, row);
  first.src = src;
  if (first.scheme.cell.bytes) first.values = *targets++;
  if (first.scheme.scale_bytes) first.scales = quantization.second ? between : *targets;
  std::vector<Quantize> steps{first};
  if (!quantization.second) return steps;

  Quantize second = second_step(quantization, first.rows);
  second.src = between;
  second.values = targets[0];
  second.scales = targets[1];
  const int64_t whole = first.rows / second.columns, rest = first.rows % second.columns;
  if (whole) steps.push_back(rows_of(second, 0, whole));
  if (rest) {
    steps.push_back(rows_of(second, whole, 1));
    steps.back().columns = steps.back().keep_end = rest;
  }
  return steps;
}

std::vector<std::pair<int64_t, Quantize>> steps_by_matrix(const Importance& importance, const Quantize& step,
                                                          int64_t first_row, int64_t between) {
  std::vector<std::pair<int64_t, Quantize>> steps;
  for (int64_t done = 0; done < step.rows; between += step.columns * int64_t(sizeof(float))) {
    const int64_t row = first_row + done, matrix = row / importance.rows;
    Quantize part = rows_of(step, done, std::min(step.rows - done, importance.rows - row % importance.rows));
    part.importance = between;
    part.number = importance.counts[matrix];
    steps.emplace_back(matrix, part);
    done += part.rows;
  }
  return steps;
}

void check_quantization(const Quantization& quantization, Element element, int64_t count, int64_t row) {
  const auto& [scheme, begin, end, number, second, second_row, importance] = quantization;
  require(is_float(element) && count > 0 && row > 0 && row < 1 << 30 && count % row == 0,
          "a tensor cannot be quantized");
  require(!is_stretch(scheme.unit) || row % scheme.unit.columns == 0, "a tensor does not fit its scheme");
  require(scheme.unit.columns ? begin == 0 && end == row : 0 <= begin && begin < end && end <= row,
          "a scheme cannot keep these columns");
  require(scheme.index != scheme_named(Nf4Scales::kName).index || element == Element::f32,
          "centred weights must be fp32");
  require(scheme.weighted == importance.has_value(), "weighted schemes, and no others, need an importance");
  require(!importance || (0 < importance->rows && importance->rows <= count &&
                          importance->rows * int64_t(importance->counts.size()) == count / row),
          "an importance does not fit its tensor");
  if (!second) return;
  require(is_stretch(scheme.unit) && scheme.cell.bytes && scheme.scale_bytes == 4 &&
              second->unit.columns == 0 && second->cell.bytes && second_row > 0 && second_row < 1 << 20,
          "a scheme's scales do not fit the second");
}

void ScaleSummary::add(const char* numbers, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t bits = load<uint32_t>(numbers + 4 * i), exponent = bits >> 23 & 0xFF;
    mantissas_[std::max(exponent, 1u)] += (bits & 0x7FFFFF) | (exponent ? 0x800000 : 0);
    largest_ = std::max(largest_, bits);
  }
  count_ += count;
}

float ScaleSummary::mean() const {
  double sum = 0;
  for (int exponent = 1; exponent < 256; ++exponent)
    sum += std::ldexp(double(mantissas_[exponent]), exponent - 150);
  return std::isinf(float(sum)) ? float(sum / double(count_)) : float(sum) / float(count_);
}

}  // namespace fastconv
