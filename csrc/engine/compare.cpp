// Comparing pairs of tensors, up to each pair's first difference.
#include <algorithm>

#include "core/errors.h"
#include "engine/fetch.h"
#include "engine/workers.h"

namespace fastconv {
namespace {

// Elements [begin, end) of a tensor as `element`. Overflow is no fault here: it shows as a difference.
const char* assembled(const Job& job, const Tile& tile, Element element, Engine& engine, cpu::Files& files) {
  const Tensor& tensor = job.tensors()[tile.tensor];
  const int64_t count = tile.end - tile.begin, result = engine.open(count * width_of(element));
  const int64_t stored =
      tensor.element == element ? result : engine.scratch(0, count * width_of(tensor.element));
  Fetcher(job, engine, files).fill(tensor, tile.begin, tile.end, stored, false);
  if (stored != result) {
    engine.run(Copy{stored,
                    result,
                    tensor.element,
                    element,
                    1,
                    {{count, width_of(tensor.element), width_of(element)}}},
               false);
  }
  return reinterpret_cast<const char*>(result);
}

}  // namespace

std::vector<int64_t> Workers::compare(const Job& job, const Progress& progress) const {
  const std::vector<Tensor>& tensors = job.tensors();
  const size_t pairs = tensors.size() / 2;
  for (size_t pair = 0; pair < pairs; ++pair) {
    const Tensor &a = tensors[2 * pair], &b = tensors[2 * pair + 1];
    require(a.count == b.count, "compared tensors differ in size");
    require(a.element == b.element || (is_float(a.element) && is_float(b.element)),
            "compared tensors differ in kind");
  }
  std::vector<int64_t> differences(pairs, -1);
  std::mutex mutex;
  Tile cursor{0, 0, 0};

  // The next tile of the first tensor of a pair, skipping pairs that are known to differ.
  const auto next = [&](const Sizes& sizes) -> std::optional<Tile> {
    const std::lock_guard lock(mutex);
    while (cursor.tensor < 2 * pairs &&
           (cursor.end == tensors[cursor.tensor].count || differences[cursor.tensor / 2] >= 0)) {
      cursor = {cursor.tensor + 2, 0, 0};
    }
    if (cursor.tensor >= 2 * pairs) return std::nullopt;
    cursor = {cursor.tensor, cursor.end, std::min(tensors[cursor.tensor].count, cursor.end + sizes.tile / 8)};
    return cursor;
  };

  const auto work = [&](const cpu::Stop& stop) {
    cpu::Files files(job.buffers());
    const auto first = cpu_engine(level_, budget_), second = cpu_engine(level_, budget_);
    for (std::optional<Tile> tile; !stop && (tile = next(first->sizes()));) {
      const Element element = tensors[tile->tensor].element;
      const Element common = element == tensors[tile->tensor + 1].element ? element : Element::f32;
      const char* a = assembled(job, *tile, common, *first, files);
      const char* b = assembled(job, {tile->tensor + 1, tile->begin, tile->end}, common, *second, files);
      const int64_t bytes = (tile->end - tile->begin) * width_of(common);
      if (memcmp(a, b, bytes) == 0) continue;
      const int64_t index = tile->begin + (std::mismatch(a, a + bytes, b).first - a) / width_of(common);
      const std::lock_guard lock(mutex);
      int64_t& known = differences[tile->tensor / 2];
      if (known < 0 || index < known) known = index;
    }
  };
  cpu::run_workers(threads_, work, [&] { progress(0); });
  return differences;
}

}  // namespace fastconv
