#include "host/huge_pages.h"

#include <algorithm>
#include <utility>

#include "host/memory.h"

namespace fastconv::cpu {
namespace {

// An old kernel refuses every time, and one that is short of whole blocks searches for long before it does.
constexpr int kMostFailures = 8;

constexpr size_t kBlocksAhead = 8;

bool make_huge([[maybe_unused]] int descriptor, [[maybe_unused]] int64_t offset) {
#ifdef __linux__
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack.
  // The block must be mapped at an aligned address, and have a page already.
  void* room = mmap(nullptr, 2 * kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return false;
  const int64_t address = (reinterpret_cast<int64_t>(room) + kHugePage - 1) / kHugePage * kHugePage;
  void* block = mmap(reinterpret_cast<void*>(address), kHugePage, PROT_READ | PROT_WRITE,
                     MAP_SHARED | MAP_FIXED, descriptor, offset);
  const bool granted =
      block != MAP_FAILED && populate(address, 1) && madvise(block, kHugePage, kCollapse) == 0;
  munmap(room, 2 * kHugePage);
  return granted;
#else
  return false;
#endif
}

}  // namespace

HugePages::HugePages(int64_t file_size) : blocks_(file_size / kHugePage) {}

// The caller holds the block's mutex.
void HugePages::try_once(int descriptor, size_t block) {
  if (std::exchange(blocks_[block].is_tried, true) || failures_ >= kMostFailures) return;
  if (make_huge(descriptor, int64_t(block) * kHugePage)) {
    failures_ = 0;
  } else {
    ++failures_;
  }
}

bool HugePages::prepare(int descriptor, int64_t offset, int64_t size) {
  const size_t end = std::min<size_t>((offset + size + kHugePage - 1) / kHugePage, blocks_.size());
  for (size_t block = offset / kHugePage; block < end; ++block) {
    std::unique_lock lock(blocks_[block].mutex, std::defer_lock);
    // While another thread prepares this block, prepare those that come next.
    const size_t last = std::min(block + kBlocksAhead, blocks_.size() - 1);
    for (size_t ahead = block + 1; !lock.try_lock() && ahead <= last; ++ahead) {
      if (const std::unique_lock other(blocks_[ahead].mutex, std::try_to_lock); other)
        try_once(descriptor, ahead);
    }
    if (!lock) lock.lock();
    try_once(descriptor, block);
  }
  return failures_ < kMostFailures;
}

}  // namespace fastconv::cpu
