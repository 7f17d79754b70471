#include "engine/boxes.h"

namespace fastconv {
namespace {

// No tile's scratch is this deep, and the band's is deeper.
constexpr size_t kKeptDepth = SIZE_MAX - 1;

// Enough for the weights that alternate within a fused tensor, and few enough to search.
constexpr size_t kMostKept = 32;

bool operator==(const Box& a, const Box& b) {
  return a.row == b.row && a.rows == b.rows && a.column == b.column && a.columns == b.columns;
}

}  // namespace

int64_t Engine::keep(const Matrix& matrix, const Box& box, const std::function<void(int64_t)>& fill) {
  for (const Kept& kept : kept_) {
    if (kept.matrix == &matrix && kept.box == box) return kept.address;
  }
  const int64_t bytes = bytes_of(matrix, box);
  if (kept_.empty() || next_kept_ + bytes > kept_end_) {
    kept_.clear();
    next_kept_ = scratch(kKeptDepth, sizes_.chunk);
    kept_end_ = next_kept_ + sizes_.chunk;
  }
  const int64_t address = next_kept_;
  next_kept_ += bytes;
  fill(address);
  if (kept_.size() == kMostKept) kept_.erase(kept_.begin());
  kept_.push_back({&matrix, box, address});
  return address;
}

}  // namespace fastconv
