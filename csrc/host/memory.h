// Host memory.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <new>

namespace fastconv::cpu {

constexpr int64_t kHugePage = 2 << 20;

// For memory that is about to be filled: faulting it in page by page costs more than the filling.
inline void prefer_huge_pages([[maybe_unused]] int64_t address, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  const int64_t begin = (address + kHugePage - 1) / kHugePage * kHugePage,
                end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Faults in a range with one call, instead of one trap for each page. False if it could not.
inline bool populate([[maybe_unused]] int64_t address, [[maybe_unused]] int64_t bytes) {
#ifdef __linux__
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE: older headers lack it, older kernels refuse it.
  const int64_t skew = address % sysconf(_SC_PAGESIZE);
  return madvise(reinterpret_cast<void*>(address - skew), skew + bytes, kPopulateWrite) == 0;
#else
  return false;
#endif
}

// The same for memory that may have been written before: populating walks every page, even one that is there.
// A page in the middle speaks for all. A few pages are not worth asking about.
inline void populate_if_absent([[maybe_unused]] int64_t address, [[maybe_unused]] int64_t bytes) {
#ifdef __linux__
  const int64_t page = sysconf(_SC_PAGESIZE);
  if (bytes < 4 * page) return;
  unsigned char state = 0;
  mincore(reinterpret_cast<void*>((address + bytes / 2) / page * page), 1, &state);
  if ((state & 1) == 0) populate(address, bytes);
#endif
}

// A reusable buffer that only grows. Mapped directly, so it is page-aligned and is returned when freed.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { release(); }

  // The contents do not survive growth.
  char* reserve(int64_t bytes) {
    if (bytes <= size_) return data_;
    release();
#ifdef __SANITIZE_ADDRESS__
    data_ = static_cast<char*>(::operator new(bytes, kAlignment));  // The sanitizer cannot guard a mapping.
#else
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
    prefer_huge_pages(reinterpret_cast<int64_t>(data), bytes);
    data_ = static_cast<char*>(data);
#endif
    size_ = bytes;
    return data_;
  }

 private:
  static constexpr std::align_val_t kAlignment{4096};

  void release() {
#ifdef __SANITIZE_ADDRESS__
    ::operator delete(data_, kAlignment);
#else
    if (data_) munmap(data_, size_);
#endif
    data_ = nullptr;
    size_ = 0;
  }

  char* data_ = nullptr;
  int64_t size_ = 0;
};

}  // namespace fastconv::cpu
