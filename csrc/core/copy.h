// The copy descriptor: the one operation that every layout change reduces to.
//
// For each index i within `axes`, the element at src + sum(i * axis.src) goes to dst + sum(i * axis.dst),
// cast if `from` and `to` differ. Positions and strides are in bytes, so nothing needs to be aligned.
#pragma once

#include <functional>
#include <vector>

#include "core/number.h"

namespace fastconv {

constexpr int kMaxAxes = 8;

// This many rows of 16-bit numbers, transposed, fill cache lines.
constexpr int64_t kFewestTransposedRows = 32;

struct Axis {
  int64_t count, src, dst;
};

struct Copy {
  int64_t src, dst;  // Offsets into buffers, and addresses by the time a kernel sees them.
  Element from, to;
  int rank;  // At least 1. Axes run from the largest destination stride to the smallest.
  Axis axes[kMaxAxes];
};

// A copy seen as `batch` transposes. `rows` are contiguous in the destination and `columns` in the source.
// Either may span several axes, which is how a head or rotary reorder rides along at no cost.
struct Transpose {
  struct Group {
    int rank;
    int64_t count;
    Axis axes[kMaxAxes];  // Innermost first.
  };
  int64_t src, dst;
  Element from, to;
  Group rows, columns, batch;
};

using CopySink = std::function<void(const Copy&)>;

// Validates and simplifies a descriptor. Every access must lie within the first `src_size` and `dst_size`
// bytes, and no destination byte may be written twice. Nothing downstream checks again.
Copy checked_copy(int64_t src, int64_t dst, Element from, Element to, std::vector<Axis> axes,
                  int64_t src_size, int64_t dst_size);

// Drops axes of one element and merges neighbours that are nested on both sides.
Copy simplified(Copy copy);

int64_t element_count(const Copy& copy);
int64_t src_span(const Copy& copy);
int64_t dst_span(const Copy& copy);
int widest_source_axis(const Copy& copy);

// Whether the innermost axis is contiguous on both sides.
bool has_dense_rows(const Copy& copy);

// Whether it is just a run of bytes.
bool is_plain(const Copy& copy);

// Whether a cast may meet a finite value that is too large.
bool can_overflow(const Copy& copy);

// The copy that goes the other way.
Copy reversed(Copy copy);

// Whether a tiled transpose suits the copy; if so, fills `result`.
bool as_transpose(const Copy& copy, Transpose& result);

// `count` steps of one axis, from `start`.
Copy sliced(Copy copy, int axis, int64_t start, int64_t count);

// The parts of `copy` whose destinations lie in [begin, end), which must not cut an element.
void clip(const Copy& copy, int64_t begin, int64_t end, const CopySink& emit);

// Elements [begin, end) of `copy`, counted in the order in which its source stores them.
void clip_in_source_order(const Copy& copy, int64_t begin, int64_t end, const CopySink& emit);

// Cuts `copy` into pieces of at most `limit` elements.
void split(const Copy& copy, int64_t limit, const CopySink& emit);

// Byte offsets of element `index` of a group.
struct Offsets {
  int64_t src, dst;
};

FASTCONV_INLINE Offsets offsets_at(const Transpose::Group& group, int64_t index) {
  Offsets offsets{0, 0};
  for (int a = 0; a < group.rank; ++a) {
    const Axis& axis = group.axes[a];
    const int64_t step = a + 1 == group.rank ? index : index % axis.count;
    offsets.src += step * axis.src;
    offsets.dst += step * axis.dst;
    if (a + 1 < group.rank) index /= axis.count;
  }
  return offsets;
}

}  // namespace fastconv
