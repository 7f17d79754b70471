// Comparing pairs of tensors, up to each pair's first difference.
#include <algorithm>

#include "core/errors.h"
#include "engine/workers.h"

namespace fastconv {
namespace {

// A tile as `element`. Overflow is no fault here: it shows as a difference.
const char* assembled(const Job& job, const Tile& tile, Element element, Engine& engine, Inputs& inputs) {
  const Element own = job.tensors()[tile.span->tensor].element;
  const int64_t count = tile.end - tile.begin, result = engine.open(count * width_of(element));
  const int64_t stored = own == element ? result : engine.scratch(0, count * width_of(own));
  Fetcher(job, engine, inputs).fill(tile, stored - tile.begin * width_of(own), false);
  if (stored != result)
    engine.run(Copy{stored, result, own, element, 1, {{count, width_of(own), width_of(element)}}}, false);
  return reinterpret_cast<const char*>(result);
}

// Hands out tiles in pairs, and skips tensors that are known to differ.
class Pairs {
 public:
  Pairs(const Job& job, const Budget& budget) : turn_bytes_(budget.turn), job_(job) {
    for (const Tensor& tensor : job.tensors())
      spans_.push_back({spans_.size(), 0, tensor.count, budget.sizes.chunk / 8});
    differences_.assign(spans_.size() / 2, -1);
  }

  const std::vector<Span>& spans() const { return spans_; }
  const std::vector<int64_t>& differences() const { return differences_; }

  // Each tile of a pair's first tensor is followed by that of its second. None at the end.
  std::vector<Tile> next() {
    const std::lock_guard lock(mutex_);
    std::vector<Tile> tiles;
    for (int64_t bytes = 0; pair_ < differences_.size() && (tiles.empty() || bytes < turn_bytes_);) {
      if (done_ == spans_[2 * pair_].end || differences_[pair_] >= 0) {
        ++pair_;
        done_ = 0;
        continue;
      }
      for (const size_t tensor : {2 * pair_, 2 * pair_ + 1}) {
        tiles.push_back(tile_at(job_, spans_[tensor], done_));
        bytes += (tiles.back().end - done_) * width_of(job_.tensors()[tensor].element);
      }
      done_ = tiles.back().end;
    }
    return tiles;
  }

  void note_difference(size_t pair, int64_t index) {
    const std::lock_guard lock(mutex_);
    if (differences_[pair] < 0 || index < differences_[pair]) differences_[pair] = index;
  }

 private:
  int64_t turn_bytes_;
  const Job& job_;
  std::vector<Span> spans_;
  std::vector<int64_t> differences_;
  std::mutex mutex_;
  size_t pair_ = 0;
  int64_t done_ = 0;  // Elements of that pair.
};

}  // namespace

std::vector<int64_t> Workers::compare(const Job& job, const Progress& progress) const {
  const std::vector<Tensor>& tensors = job.tensors();
  for (size_t first = 0; first + 1 < tensors.size(); first += 2) {
    const Tensor &a = tensors[first], &b = tensors[first + 1];
    require(a.count == b.count, "compared tensors differ in size");
    require(a.element == b.element || (is_float(a.element) && is_float(b.element)),
            "compared tensors differ in kind");
  }
  const Limits limits{limits_.threads, limits_.memory, Buffer::host, kCpuChunk};
  const Budget budget = budget_for(job, limits, false, false);
  Pairs pairs(job, budget);
  const int threads = threads_for(job, pairs.spans(), limits, budget);

  const auto work = [&](const cpu::Stop& stop) {
    Inputs inputs(job.buffers(), budget, most_open_files(threads));
    const std::unique_ptr<Engine> engines[] = {cpu_engine(level_, budget.sizes, nullptr),
                                               cpu_engine(level_, budget.sizes, nullptr)};
    const char* data[2] = {};
    const auto make = [&](const Tile& tile) {
      const size_t pair = tile.span->tensor / 2, side = tile.span->tensor % 2;
      const Element element = tensors[2 * pair].element;
      const Element common = element == tensors[2 * pair + 1].element ? element : Element::f32;
      data[side] = assembled(job, tile, common, *engines[side], inputs);
      const int64_t bytes = (tile.end - tile.begin) * width_of(common);
      if (side == 0 || memcmp(data[0], data[1], bytes) == 0) return;
      const int64_t equal_bytes = std::mismatch(data[0], data[0] + bytes, data[1]).first - data[0];
      pairs.note_difference(pair, tile.begin + equal_bytes / width_of(common));
    };
    Fetcher(job, *engines[0], inputs).with_prefetch(stop, [&] { return pairs.next(); }, make);
  };
  cpu::run_workers(threads, work, [&] { progress(0); });
  return pairs.differences();
}

}  // namespace fastconv
