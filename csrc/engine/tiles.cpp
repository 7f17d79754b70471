#include "engine/tiles.h"

#include <algorithm>
#include <climits>
#include <map>

namespace fastconv {
namespace {

constexpr size_t kLanesAtOnce = 64;

constexpr int kRemoteLane = INT_MIN;

// How many elements ahead sources are announced, at least: for one lane, and for all lanes together.
constexpr int64_t kLaneAhead = 16 << 20, kAllAhead = 64 << 20;

std::optional<int> file_of(const Job& job, const Span& span) {
  const std::vector<Target>& targets = job.tensors()[span.tensor].targets;
  if (span.in_source_order || targets.empty()) return std::nullopt;
  if (job.buffers()[targets[0].buffer].kind != Buffer::file) return std::nullopt;
  return targets[0].buffer;
}

// Whether it goes from far away into memory, which may be filled in any order.
bool follows_source(const Job& job, const Span& span) {
  const Tensor& tensor = job.tensors()[span.tensor];
  if (span.in_band || tensor.targets.empty() || tensor.reads.empty()) return false;
  const Buffer::Kind target = job.buffers()[tensor.targets[0].buffer].kind;
  const auto& source = job.buffers()[tensor.reads[0].buffer].source;
  return (target == Buffer::host || target == Buffer::device) && source && source->pace.is_remote();
}

void sort_by_source(const Job& job, std::vector<const Span*>& spans) {
  const auto start = [&](const Span* span) {
    const Read& read = job.tensors()[span->tensor].reads[0];
    return std::pair(read.buffer, read.copy.src);
  };
  std::stable_sort(spans.begin(), spans.end(),
                   [&](const Span* a, const Span* b) { return start(a) < start(b); });
}

}  // namespace

TileQueue::TileQueue(const Job& job, const std::vector<Span>& spans, int threads, int64_t turn_bytes)
    : job_(job), turn_bytes_(turn_bytes) {
  double total = 1, before = 0;
  for (const Span& span : spans) total += double(span.end - span.begin);
  std::map<int, size_t> lane_of;  // By file, or by a negative number for each thread.
  for (const Span& span : spans) {
    const int share = std::min(int(before / total * threads), threads - 1);
    const int key = follows_source(job, span) ? kRemoteLane : file_of(job, span).value_or(-1 - share);
    const auto [entry, is_new] = lane_of.try_emplace(key, lanes_.size());
    if (is_new) lanes_.emplace_back();
    Lane& lane = lanes_[entry->second];
    lane.spans.push_back(&span);
    lane.total += span.end - span.begin;
    before += double(span.end - span.begin);
  }
  if (lane_of.count(kRemoteLane)) sort_by_source(job, lanes_[lane_of[kRemoteLane]].spans);
  for (size_t lane = lanes_.size(); lane > 0; --lane) active_.push_back(lane - 1);
}

Tile TileQueue::advance(const Lane& lane, Cursor& cursor) const {
  const Span& span = *lane.spans[cursor.span];
  const Tile tile = tile_at(job_, span, span.begin + cursor.offset);
  const bool is_last = tile.end == span.end;
  cursor.span += is_last;
  cursor.offset = is_last ? 0 : tile.end - span.begin;
  cursor.done += tile.end - tile.begin;
  return tile;
}

void TileQueue::hand_out(Lane& lane, std::vector<Tile>& tiles) const {
  for (int64_t bytes = 0; lane.handed_out.done < lane.total && bytes <= turn_bytes_;) {
    Cursor after = lane.handed_out;
    const Tile tile = advance(lane, after);
    bytes += bytes_of(job_, *tile.span, tile.end - tile.begin);
    if (bytes > turn_bytes_ && !tiles.empty()) return;
    tiles.push_back(tile);
    lane.handed_out = after;
  }
}

void TileQueue::look_ahead(Lane& lane, std::vector<Tile>& coming) const {
  const int64_t ahead = std::min(kLaneAhead, kAllAhead / int64_t(std::min(active_.size(), kLanesAtOnce)));
  if (lane.announced.done >= lane.handed_out.done + ahead) return;
  const int64_t goal = std::min(lane.handed_out.done + 2 * ahead, lane.total);
  while (lane.announced.done < goal) coming.push_back(advance(lane, lane.announced));
}

bool TileQueue::next(Turn& turn) {
  turn.tiles.clear();
  turn.coming.clear();
  const std::lock_guard lock(mutex_);
  if (turn.lane) --lanes_[*turn.lane].threads;
  if (active_.empty()) return false;
  const auto rank = [&](size_t l) {
    return std::pair(lanes_[l].threads, double(lanes_[l].handed_out.done) / double(lanes_[l].total));
  };
  const auto chosen =
      std::min_element(active_.rbegin(), active_.rbegin() + std::min(active_.size(), kLanesAtOnce),
                       [&](size_t a, size_t b) { return rank(a) < rank(b); });
  turn.lane = *chosen;
  Lane& lane = lanes_[*chosen];
  ++lane.threads;
  hand_out(lane, turn.tiles);
  look_ahead(lane, turn.coming);
  if (lane.handed_out.done == lane.total) active_.erase(std::next(chosen).base());
  return true;
}

}  // namespace fastconv
