#include "core/copy.h"

#include <algorithm>

#include "core/errors.h"

namespace fastconv {
namespace {

// Returns how many axes remain.
int merge_axes(Axis* axes, int rank) {
  int kept = 0;
  for (int a = 0; a < rank; ++a) {
    const Axis axis = axes[a];
    if (axis.count == 1) continue;
    Axis* outer = kept ? &axes[kept - 1] : nullptr;
    if (outer && outer->src == axis.count * axis.src && outer->dst == axis.count * axis.dst) {
      *outer = {outer->count * axis.count, axis.src, axis.dst};
    } else {
      axes[kept++] = axis;
    }
  }
  return kept;
}

void grow(int64_t& span, int64_t count, int64_t stride, int64_t limit) {
  int64_t reach;
  const bool wraps =
      __builtin_mul_overflow(count - 1, stride, &reach) || __builtin_add_overflow(span, reach, &span);
  require(!wraps && span <= limit, "a copy leaves its buffer");
}

void add(Transpose::Group& group, const Axis& axis) {
  group.axes[group.rank++] = axis;
  group.count *= axis.count;
}

}  // namespace

Copy checked_copy(int64_t src, int64_t dst, Element from, Element to, std::vector<Axis> axes,
                  int64_t src_size, int64_t dst_size) {
  constexpr int64_t kLargestBuffer = int64_t(1) << 56;  // Keeps every later product far from wrapping.
  require(from == to || (is_float(from) && is_float(to)), "casts are among bf16, fp16 and fp32");
  require(src_size <= kLargestBuffer && dst_size <= kLargestBuffer, "a buffer is too large");
  require(src >= 0 && dst >= 0 && src <= src_size - width_of(from) && dst <= dst_size - width_of(to),
          "a copy leaves its buffer");
  std::sort(axes.begin(), axes.end(), [](const Axis& a, const Axis& b) { return a.dst > b.dst; });
  int64_t read = width_of(from), written = width_of(to);
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    require(axis->count >= 1 && axis->src >= 0 && axis->dst >= 0, "a copy has an empty or reversed axis");
    require(axis->count == 1 || axis->dst >= written, "a copy overlaps itself in the destination");
    grow(read, axis->count, axis->src, src_size - src);
    grow(written, axis->count, axis->dst, dst_size - dst);
  }
  Copy copy{src, dst, from, to, merge_axes(axes.data(), int(axes.size())), {}};
  require(copy.rank <= kMaxAxes, "a copy has more than 8 axes that cannot be merged");
  std::copy_n(axes.begin(), copy.rank, copy.axes);
  return simplified(copy);
}

Copy simplified(Copy copy) {
  copy.rank = merge_axes(copy.axes, copy.rank);
  if (copy.rank == 0) copy.axes[copy.rank++] = {1, width_of(copy.from), width_of(copy.to)};
  return copy;
}

int64_t element_count(const Copy& copy) {
  int64_t count = 1;
  for (int a = 0; a < copy.rank; ++a) count *= copy.axes[a].count;
  return count;
}

int64_t src_span(const Copy& copy) {
  int64_t span = width_of(copy.from);
  for (int a = 0; a < copy.rank; ++a) span += (copy.axes[a].count - 1) * copy.axes[a].src;
  return span;
}

int widest_source_axis(const Copy& copy) {
  int widest = 0;
  for (int a = 1; a < copy.rank; ++a) {
    if (copy.axes[a].src > copy.axes[widest].src) widest = a;
  }
  return widest;
}

int64_t dst_span(const Copy& copy) {
  int64_t span = width_of(copy.to);
  for (int a = 0; a < copy.rank; ++a) span += (copy.axes[a].count - 1) * copy.axes[a].dst;
  return span;
}

bool has_dense_rows(const Copy& copy) {
  const Axis& inner = copy.axes[copy.rank - 1];
  return inner.src == width_of(copy.from) && inner.dst == width_of(copy.to);
}

bool is_plain(const Copy& copy) { return copy.rank == 1 && copy.from == copy.to && has_dense_rows(copy); }

bool can_overflow(const Copy& copy) {
  return copy.from != copy.to && copy.from != Element::f16 && copy.to != Element::f32;
}

Copy reversed(Copy copy) {
  std::swap(copy.src, copy.dst);
  std::swap(copy.from, copy.to);
  for (int a = 0; a < copy.rank; ++a) std::swap(copy.axes[a].src, copy.axes[a].dst);
  std::stable_sort(copy.axes, copy.axes + copy.rank,
                   [](const Axis& a, const Axis& b) { return a.dst > b.dst; });
  return simplified(copy);
}

bool as_transpose(const Copy& copy, Transpose& result) {
  if (has_dense_rows(copy)) return false;
  result = {copy.src, copy.dst, copy.from, copy.to, {0, 1, {}}, {0, 1, {}}, {0, 1, {}}};
  bool taken[kMaxAxes] = {};
  const auto extend = [&](Transpose::Group& group, int64_t Axis::* stride, int width) {
    for (int a = 0; a < copy.rank; ++a) {
      if (taken[a] || copy.axes[a].*stride != group.count * width) continue;
      add(group, copy.axes[a]);
      return taken[a] = true;
    }
    return false;
  };
  const auto more_rows = [&] { return extend(result.rows, &Axis::dst, width_of(copy.to)); };
  const auto more_columns = [&] { return extend(result.columns, &Axis::src, width_of(copy.from)); };
  if (!more_rows() || !more_columns()) return false;
  // An axis may continue either group; the shorter group has more to gain from it.
  while (result.rows.count <= result.columns.count ? more_rows() || more_columns()
                                                   : more_columns() || more_rows()) {
  }
  for (int a = copy.rank - 1; a >= 0; --a) {
    if (!taken[a]) add(result.batch, copy.axes[a]);
  }
  constexpr int kThinnest = 4;  // Below this, tiles are nearly empty and plain gathering is faster.
  return std::min(result.rows.count, result.columns.count) >= kThinnest;
}

Copy sliced(Copy copy, int axis, int64_t start, int64_t count) {
  copy.src += start * copy.axes[axis].src;
  copy.dst += start * copy.axes[axis].dst;
  copy.axes[axis].count = count;
  return simplified(copy);
}

void clip(const Copy& copy, int64_t begin, int64_t end, const CopySink& emit) {
  const int64_t span = dst_span(copy);
  if (copy.dst >= end || copy.dst + span <= begin) return;
  if (copy.dst >= begin && copy.dst + span <= end) return emit(copy);
  const Axis& outer = copy.axes[0];
  require(outer.count > 1, "a tile boundary cuts an element");
  // Steps [first, last) lie wholly inside; at most the step on either side is cut.
  const int64_t step_span = span - (outer.count - 1) * outer.dst;
  const int64_t first = begin <= copy.dst ? 0 : (begin - copy.dst + outer.dst - 1) / outer.dst;
  const int64_t room = end - copy.dst - step_span;
  const int64_t last = room < 0 ? 0 : std::min(outer.count, room / outer.dst + 1);
  if (first > 0) clip(sliced(copy, 0, first - 1, 1), begin, end, emit);
  if (first < last) emit(sliced(copy, 0, first, last - first));
  if (last >= first && last < outer.count) clip(sliced(copy, 0, last, 1), begin, end, emit);
}

void clip_in_source_order(const Copy& copy, int64_t begin, int64_t end, const CopySink& emit) {
  const int64_t total = element_count(copy);
  if (begin >= total || end <= 0) return;
  if (begin <= 0 && end >= total) return emit(copy);
  const int axis = widest_source_axis(copy);
  const int64_t step = total / copy.axes[axis].count;
  const auto within_step = [&](int64_t index) {
    clip_in_source_order(sliced(copy, axis, index, 1), begin - index * step, end - index * step, emit);
  };
  // Steps [first, last) lie wholly inside; at most the step on either side is cut.
  const int64_t first = (std::max<int64_t>(begin, 0) + step - 1) / step, last = std::min(end, total) / step;
  if (first > 0) within_step(first - 1);
  if (first < last) emit(sliced(copy, axis, first, last - first));
  if (last >= first && last < copy.axes[axis].count) within_step(last);
}

void split(const Copy& copy, int64_t limit, const CopySink& emit) {
  const int64_t total = element_count(copy);
  if (total <= limit) return emit(copy);
  const int64_t count = copy.axes[0].count;
  const int64_t steps = std::max<int64_t>(1, limit / (total / count));
  for (int64_t start = 0; start < count; start += steps) {
    split(sliced(copy, 0, start, std::min(steps, count - start)), limit, emit);
  }
}

}  // namespace fastconv
