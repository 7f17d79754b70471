#include "host/huge_pages.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "host/memory.h"

namespace fastconv::cpu {
namespace {

// An old kernel refuses every time, and one that is short of whole blocks searches for long before it does.
constexpr int kMostFailures = 8;

// Each request waits for all other cores, so it is made for several pages.
constexpr int64_t kBlockBytes = 2 * kHugePage;

constexpr size_t kBlocksAhead = 8;

bool make_huge([[maybe_unused]] char* start, [[maybe_unused]] int64_t size) {
#ifdef __linux__
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack.
  for (int64_t at = 0; at < size; at += kHugePage) {
    if (!populate(reinterpret_cast<int64_t>(start + at), 1)) return false;  // Each must have a page already.
  }
  return madvise(start, size, kCollapse) == 0;
#else
  return false;
#endif
}

}  // namespace

HugePages::HugePages(int descriptor, int64_t file_size)
    : size_(file_size / kHugePage * kHugePage), blocks_((size_ + kBlockBytes - 1) / kBlockBytes) {
  if (size_ == 0) return;
  void* room = mmap(nullptr, size_ + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room != MAP_FAILED) {
    room_ = room;
    const int64_t address = (reinterpret_cast<int64_t>(room) + kHugePage - 1) / kHugePage * kHugePage;
    void* mapping = mmap(reinterpret_cast<void*>(address), size_, PROT_READ | PROT_WRITE,
                         MAP_SHARED | MAP_FIXED, descriptor, 0);
    if (mapping != MAP_FAILED) mapping_ = static_cast<char*>(mapping);
  }
  if (!mapping_) failures_ = kMostFailures;
}

HugePages::~HugePages() {
  if (room_) munmap(room_, size_ + kHugePage);
}

void HugePages::drop(int64_t offset, int64_t size) const {
  const int64_t begin = offset / kHugePage * kHugePage;
  const int64_t end = (offset + size + kHugePage - 1) / kHugePage * kHugePage;
  madvise(mapping_ + begin, end - begin, MADV_DONTNEED);
}

// The caller holds the block's mutex.
void HugePages::try_once(size_t block) {
  if (std::exchange(blocks_[block].is_tried, true) || failures_ >= kMostFailures) return;
  const int64_t offset = int64_t(block) * kBlockBytes, size = std::min(kBlockBytes, size_ - offset);
  blocks_[block].is_huge = make_huge(mapping_ + offset, size);
  drop(offset, size);
  if (blocks_[block].is_huge) {
    failures_ = 0;
  } else {
    ++failures_;
  }
}

bool HugePages::prepare(int64_t offset, int64_t size) {
  const size_t end = std::min<size_t>((offset + size + kBlockBytes - 1) / kBlockBytes, blocks_.size());
  for (size_t block = offset / kBlockBytes; block < end; ++block) {
    std::unique_lock lock(blocks_[block].mutex, std::defer_lock);
    // While another thread prepares this block, prepare those that come next.
    const size_t last = std::min(block + kBlocksAhead, blocks_.size() - 1);
    for (size_t ahead = block + 1; !lock.try_lock() && ahead <= last; ++ahead) {
      if (const std::unique_lock other(blocks_[ahead].mutex, std::try_to_lock); other) try_once(ahead);
    }
    if (!lock) lock.lock();
    try_once(block);
  }
  return failures_ < kMostFailures;
}

bool HugePages::write(int64_t offset, int64_t size, const char* src) {
  if (offset + size > size_) return false;
  for (int64_t block = offset / kBlockBytes; block * kBlockBytes < offset + size; ++block) {
    if (!blocks_[block].is_huge) return false;
  }
  memcpy(mapping_ + offset, src, size);
  drop(offset, size);
  return true;
}

}  // namespace fastconv::cpu
