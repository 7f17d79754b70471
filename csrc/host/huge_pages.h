// Huge pages for a file on tmpfs, shared by the threads that fill it.
//
// Most of the time of a write to tmpfs goes to allocating and accounting for 4 kB pages, one by one. Asking
// for huge pages beforehand avoids that. It is only a hint, and changes no byte of the file.
//
// The asking needs a mapping. The file is mapped once, since every thread would wait for each mmap and
// munmap. Pages leave the mapping as soon as they are made or written, so they do not pile up in the process.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <vector>

namespace fastconv::cpu {

class HugePages {
 public:
  HugePages(int descriptor, int64_t file_size);
  HugePages(const HugePages&) = delete;
  HugePages& operator=(const HugePages&) = delete;
  ~HugePages();

  // Call it before writing a range. Returns whether the system still grants them.
  bool prepare(int64_t offset, int64_t size);

  // Writes a prepared range through the mapping. False, with nothing written, unless all its pages are huge.
  bool write(int64_t offset, int64_t size, const char* src);

 private:
  // A few huge pages, which are asked for together.
  struct Block {
    std::mutex mutex;  // Held while it is being made huge.
    bool is_tried = false;
    std::atomic<bool> is_huge{false};
  };

  void try_once(size_t block);
  void drop(int64_t offset, int64_t size) const;

  int64_t size_;  // Of the file's whole huge pages.
  void* room_ = nullptr;
  char* mapping_ = nullptr;  // Within the room, and aligned.
  std::vector<Block> blocks_;
  std::atomic<int> failures_{0};
};

}  // namespace fastconv::cpu
