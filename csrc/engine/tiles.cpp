#include "engine/tiles.h"

#include <algorithm>

namespace fastconv {
namespace {

// A tile of a transposed tensor is a strip of source columns. This wide a strip is read efficiently.
constexpr int64_t kStripBytes = 16384;

constexpr size_t kLanesAtOnce = 64;

// How many elements ahead sources are announced, at least: for one lane, and for all lanes together.
constexpr int64_t kLaneAhead = 16 << 20, kAllAhead = 64 << 20;

int64_t tile_elements(const Tensor& tensor, const Sizes& sizes) {
  const int64_t width = width_of(tensor.element);
  int64_t bytes = sizes.tile;
  for (const Read& read : tensor.reads) {
    Transpose transpose;
    if (as_transpose(read.copy, transpose)) {
      bytes =
          std::clamp(kStripBytes / width_of(read.copy.from) * tensor.row * width, bytes, sizes.large_tile);
    }
  }
  const int64_t rows = bytes / width / tensor.row;
  // Whole cache lines of the strip, so that no tile of the kernel has a ragged edge.
  const int64_t count = rows == 0 ? bytes / width : (rows > 64 ? rows / 64 * 64 : rows) * tensor.row;
  const int64_t granule = tensor.quantization ? quantized_granule(*tensor.quantization, tensor.row) : 1;
  return std::max<int64_t>(count / granule, 1) * granule;
}

}  // namespace

TileQueue::TileQueue(const Job& job, int threads) : job_(job), lanes_(job.buffers().size() + threads) {
  double total = 1, before = 0;
  for (const Tensor& tensor : job.tensors()) total += double(tensor.count);
  for (const Tensor& tensor : job.tensors()) {
    const bool to_file =
        !tensor.targets.empty() && job.buffers()[tensor.targets[0].buffer].kind == Buffer::file;
    const int share = std::min(int(before / total * threads), threads - 1);
    lane_of_.push_back(to_file ? tensor.targets[0].buffer : job.buffers().size() + share);
    if (tensor.count == 0) continue;
    Lane& lane = lanes_[lane_of_.back()];
    if (lane.tensors.empty()) active_.push_back(lane_of_.back());
    lane.tensors.push_back(lane_of_.size() - 1);
    lane.total += tensor.count;
    before += double(tensor.count);
  }
  std::reverse(active_.begin(), active_.end());
}

void TileQueue::look_ahead(Lane& lane, std::vector<Tile>& coming) const {
  coming.clear();
  const int64_t ahead = std::min(kLaneAhead, kAllAhead / int64_t(std::min(active_.size(), kLanesAtOnce)));
  if (lane.announced >= lane.done + ahead) return;
  const int64_t goal = std::min(lane.done + 2 * ahead, lane.total);
  while (lane.announced < goal) {
    const size_t index = lane.tensors[lane.announced_tensor];
    const int64_t count = job_.tensors()[index].count, begin = lane.announced_element;
    const int64_t end = std::min(count, begin + goal - lane.announced);
    coming.push_back({index, begin, end});
    lane.announced += end - begin;
    lane.announced_element = end % count;
    lane.announced_tensor += end == count;
  }
}

std::optional<Tile> TileQueue::next(const Sizes& sizes, const std::optional<Tile>& previous,
                                    std::vector<Tile>* coming) {
  const std::lock_guard lock(mutex_);
  if (previous) --lanes_[lane_of_[previous->tensor]].threads;
  if (active_.empty()) return std::nullopt;
  const auto rank = [&](size_t l) {
    return std::pair(lanes_[l].threads, double(lanes_[l].done) / double(lanes_[l].total));
  };
  const auto chosen =
      std::min_element(active_.rbegin(), active_.rbegin() + std::min(active_.size(), kLanesAtOnce),
                       [&](size_t a, size_t b) { return rank(a) < rank(b); });
  Lane& lane = lanes_[*chosen];
  const Tensor& tensor = job_.tensors()[lane.tensors[lane.tensor]];
  const Tile tile{lane.tensors[lane.tensor], lane.element,
                  std::min(tensor.count, lane.element + tile_elements(tensor, sizes))};
  ++lane.threads;
  lane.done += tile.end - tile.begin;
  if (coming) look_ahead(lane, *coming);
  lane.element = tile.end % tensor.count;
  if (lane.element == 0 && ++lane.tensor == lane.tensors.size()) active_.erase(std::next(chosen).base());
  return tile;
}

}  // namespace fastconv
