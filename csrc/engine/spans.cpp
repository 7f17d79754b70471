#include "engine/spans.h"

#include <algorithm>
#include <map>

namespace fastconv {
namespace {

// Small tensors share a band up to this size. It is long enough to keep the threads busy between two waits.
constexpr int64_t kSharedBandBytes = 32 << 20;

bool is_transposed(const Tensor& tensor) {
  return std::any_of(tensor.reads.begin(), tensor.reads.end(), [](const Read& read) {
    Transpose transpose;
    return as_transpose(read.copy, transpose);
  });
}

bool reads_only(const Job& job, const Tensor& tensor, Buffer::Kind memory) {
  return std::all_of(tensor.reads.begin(), tensor.reads.end(),
                     [&](const Read& read) { return job.buffers()[read.buffer].kind == memory; });
}

// The rows under one tile take two chunks, so that each sibling's share is still worth a write.
Span shared_span(const Job& job, const Siblings& siblings, Sizes sizes) {
  const Tensor& tensor = job.tensors()[siblings.tensors[0]];
  sizes.chunk = std::max(2 * sizes.chunk / siblings.spread, kSmallestChunk);
  return {siblings.tensors[0], 0, tensor.count, tile_elements(tensor, sizes), false, std::nullopt, &siblings};
}

// Files advance side by side, so that ranks read the same source tensor at about the same time.
void interleave_files(const Job& job, std::vector<Span>& spans) {
  std::map<int, double> totals;
  std::map<size_t, double> starts;
  const auto file_of = [&](const Span& span) {
    const std::vector<Target>& targets = job.tensors()[span.tensor].targets;
    const bool to_file = !targets.empty() && job.buffers()[targets[0].buffer].kind == Buffer::file;
    return to_file ? targets[0].buffer : -1;
  };
  for (const Span& span : spans) {
    starts[span.tensor] = totals[file_of(span)];
    totals[file_of(span)] += double(span.end);
  }
  for (const Span& span : spans) starts[span.tensor] /= totals[file_of(span)];
  std::stable_sort(spans.begin(), spans.end(),
                   [&](const Span& a, const Span& b) { return starts[a.tensor] < starts[b.tensor]; });
}

// Calls `use` with each copy of a span, and the position of its first element in the source's order.
template <class Use>
void for_each_copy(const Job& job, const Span& span, Use use) {
  const Tensor& tensor = job.tensors()[span.tensor];
  const int width = width_of(tensor.element);
  int64_t position = span.begin;
  for (const Read& read : tensor.reads) {
    clip(read.copy, span.begin * width, span.end * width, [&](const Copy& copy) {
      use(read.buffer, copy, position);
      position += element_count(copy);
    });
  }
}

// Codes are small, so a tile can afford more rows of them. Transposed, each write is then several cache
// lines.
int64_t fewest_rows(const Buffer& source) {
  const bool is_dequantized = source.matrix && source.matrix->kind == Matrix::dequantized;
  return is_dequantized ? 8 * kFewestTransposedRows : kFewestTransposedRows;
}

// About `wanted` elements, in whole rows of the source. A power of two of them cuts no head in two.
int64_t in_source_rows(const Buffer& source, const Copy& copy, int64_t wanted) {
  const auto by_source = [](const Axis& a, const Axis& b) { return a.src < b.src; };
  const int64_t row = std::min_element(copy.axes, copy.axes + copy.rank, by_source)->count;
  if (row > wanted) return wanted;
  int64_t rows = fewest_rows(source);
  while (2 * rows * row <= wanted) rows *= 2;
  return rows * row;
}

}  // namespace

int64_t tile_elements(const Tensor& tensor, Sizes sizes) {
  const int64_t most = sizes.chunk / width_of(tensor.element), rows = most / tensor.row;
  // Whole cache lines of a transposed source, so that no tile of the kernel has a ragged edge.
  const int64_t count = rows == 0 ? most : (rows > 64 ? rows / 64 * 64 : rows) * tensor.row;
  const int64_t granule = tensor.quantization ? quantized_granule(*tensor.quantization, tensor.row) : 1;
  return std::max<int64_t>(count / granule, 1) * granule;
}

int64_t resident_address(const Job& job, const Tensor& tensor, Buffer::Kind memory) {
  if (tensor.reads.size() != 1 || !reads_only(job, tensor, memory)) return 0;
  const auto& [buffer, copy] = tensor.reads[0];
  const int64_t address = job.buffers()[buffer].address + copy.src;
  return is_plain(copy) && address % 16 == 0 ? address : 0;
}

bool is_written_in_place(const Job& job, const Tensor& tensor, Buffer::Kind memory) {
  const auto in_place = [&](const Target& target) {
    return job.buffers()[target.buffer].kind == memory && !target.layout;
  };
  return !tensor.targets.empty() && std::all_of(tensor.targets.begin(), tensor.targets.end(), in_place);
}

bool needs_no_buffer(const Job& job, const Tensor& tensor, Buffer::Kind memory) {
  if (!is_written_in_place(job, tensor, memory) || !reads_only(job, tensor, memory)) return false;
  if (!tensor.quantization) return true;
  const int64_t between =
      quantized_size(*tensor.quantization, tensor.element, tensor.count, tensor.row).between;
  return between == 0 && resident_address(job, tensor, memory);
}

Route route_of(const Job& job, const std::vector<Siblings>& siblings, Buffer::Kind memory, Sizes sizes) {
  std::vector<const Siblings*> siblings_of(job.tensors().size());
  for (const Siblings& group : siblings) {
    for (const size_t tensor : group.tensors) siblings_of[tensor] = &group;
  }
  Route route;
  for (size_t index = 0; index < job.tensors().size(); ++index) {
    const Tensor& tensor = job.tensors()[index];
    if (tensor.count == 0) continue;
    if (const Siblings* group = siblings_of[index]) {
      if (index == group->tensors[0]) route.straight.push_back(shared_span(job, *group, sizes));
      continue;
    }
    // A GPU shares a kernel out by itself. On the CPU, tiles are how threads share.
    const bool whole = memory == Buffer::device && needs_no_buffer(job, tensor, memory);
    Span span{index, 0, tensor.count, whole ? tensor.count : tile_elements(tensor, sizes)};
    span.in_source_order =
        tensor.count > span.tile && !reads_only(job, tensor, memory) && is_transposed(tensor);
    const bool in_place = !tensor.quantization && is_written_in_place(job, tensor, memory);
    (span.in_source_order && !in_place ? route.banded : route.straight).push_back(span);
  }
  interleave_files(job, route.banded);
  return route;
}

Bands::Bands(const Job& job, const std::vector<Span>& spans, int64_t most_bytes) : job_(job), spans_(spans) {
  int64_t total = 0;
  for (const Span& span : spans) {
    const int width = width_of(job.tensors()[span.tensor].element);
    // Equal parts, each a whole number of tiles.
    const int64_t tiles = (span.end + span.tile - 1) / span.tile;
    const int64_t most_tiles = std::max<int64_t>(most_bytes / (span.tile * width), 1);
    const int64_t parts = (tiles + most_tiles - 1) / most_tiles;
    bytes_ = std::max(bytes_, aligned((tiles + parts - 1) / parts * span.tile * width));
    total = std::min(total + aligned(span.end * width), kSharedBandBytes);
  }
  bytes_ = std::max(bytes_, std::min(total, most_bytes));
}

std::vector<Span> Bands::next() {
  std::vector<Span> band;
  for (int64_t used = 0; index_ < spans_.size();) {
    Span span = spans_[index_];
    const int64_t count = span.end, width = width_of(job_.tensors()[span.tensor].element);
    const int64_t shared_room = std::min(bytes_, kSharedBandBytes) - used;
    if (used && (count - done_) * width > shared_room) break;
    span.begin = done_;
    span.in_band = used;
    if ((count - done_) * width > bytes_) span.end = done_ + bytes_ / width / span.tile * span.tile;
    band.push_back(span);
    used += aligned((span.end - span.begin) * width);
    done_ = span.end % count;
    if (done_) break;
    ++index_;
  }
  return band;
}

Tile tile_at(const Job& job, const Span& span, int64_t begin) {
  if (!span.in_source_order) return {&span, begin, std::min(span.end, begin + span.tile)};
  Tile tile{&span, begin, span.end};
  for_each_copy(job, span, [&](int buffer, const Copy& copy, int64_t position) {
    if (position > begin) return;
    tile.end = std::min(position + element_count(copy),
                        begin + in_source_rows(job.buffers()[buffer], copy, span.tile));
  });
  return tile;
}

void for_each_sibling(const Tile& tile, const std::function<void(const Tile&)>& use) {
  if (!tile.span->siblings) return use(tile);
  for (const size_t tensor : tile.span->siblings->tensors) {
    const Span own{tensor, tile.span->begin, tile.span->end, tile.span->tile};
    use({&own, tile.begin, tile.end});
  }
}

int64_t bytes_of(const Job& job, const Span& span, int64_t count) {
  const int64_t tensors = span.siblings ? int64_t(span.siblings->tensors.size()) : 1;
  return tensors * count * width_of(job.tensors()[span.tensor].element);
}

void for_each_read(const Job& job, const Tile& tile, const std::function<void(int, const Copy&)>& use) {
  const Span& span = *tile.span;
  if (!span.in_source_order) {
    const Span just_the_tile{span.tensor, tile.begin, tile.end, span.tile};
    return for_each_copy(job, just_the_tile,
                         [&](int buffer, const Copy& copy, int64_t) { use(buffer, copy); });
  }
  for_each_copy(job, span, [&](int buffer, const Copy& copy, int64_t position) {
    clip_in_source_order(copy, tile.begin - position, tile.end - position,
                         [&](const Copy& part) { use(buffer, part); });
  });
}

}  // namespace fastconv
