// The ranges of tensors that one pass of the threads makes, and how each is cut into tiles.
//
// A range of a transposed tensor is a narrow strip of its source's columns, which would take a read for each
// row. So such a tensor is made in its source's order instead. A target in memory can be filled that way as
// it is. Anything else is first assembled in a band: one large buffer, which all threads fill and then empty.
#pragma once

#include "engine/engine.h"
#include "engine/siblings.h"

namespace fastconv {

constexpr int64_t kSmallestChunk = 8 << 10;

// Elements [begin, end) of a tensor.
struct Span {
  size_t tensor;
  int64_t begin, end;
  int64_t tile;  // Elements in each.
  // Its tiles count the elements copy by copy, and within a copy as the source stores them.
  bool in_source_order = false;
  // Its offset in the band, which tiles in the source's order fill and others are made from.
  std::optional<int64_t> in_band = std::nullopt;
  const Siblings* siblings = nullptr;  // If it stands for all of these.
};

struct Tile {
  const Span* span;
  int64_t begin, end;
};

// A job's tensors, divided by whether they need the band.
struct Route {
  std::vector<Span> straight, banded;
};

// `memory` is the kind that the engine's kernels address.
Route route_of(const Job& job, const std::vector<Siblings>& siblings, Buffer::Kind memory, Sizes sizes);

// As many whole rows and granules as a chunk holds, and at least one granule.
int64_t tile_elements(const Tensor& tensor, Sizes sizes);

// Whether all its targets are dense, and in that kind of memory.
bool is_written_in_place(const Job& job, const Tensor& tensor, Buffer::Kind memory);

// Whether a tensor goes from the engine's memory to the engine's memory with no buffer between.
bool needs_no_buffer(const Job& job, const Tensor& tensor, Buffer::Kind memory);

// Where the whole tensor already lies in that kind of memory, dense and aligned, or 0.
int64_t resident_address(const Job& job, const Tensor& tensor, Buffer::Kind memory);

// Cuts spans into what the band holds at one time.
class Bands {
 public:
  Bands(const Job& job, const std::vector<Span>& spans, int64_t most_bytes);

  int64_t bytes() const { return bytes_; }  // Of the largest.

  // The spans that fill the next band. None at the end.
  std::vector<Span> next();

 private:
  const Job& job_;
  const std::vector<Span>& spans_;
  int64_t bytes_ = 0, done_ = 0;  // `done_` counts elements of the span at `index_`.
  size_t index_ = 0;
};

// The tile of a span that starts at `begin`.
Tile tile_at(const Job& job, const Span& span, int64_t begin);

// Calls `use` with the tile, or with the same tile of each sibling.
void for_each_sibling(const Tile& tile, const std::function<void(const Tile&)>& use);

// The bytes that so many elements of a span stand for.
int64_t bytes_of(const Job& job, const Span& span, int64_t count);

// The copies that make a tile. Their destinations count from the start of the tensor.
void for_each_read(const Job& job, const Tile& tile, const std::function<void(int buffer, const Copy&)>& use);

}  // namespace fastconv
