// Huge pages for a file on tmpfs, shared by the threads that fill it.
//
// Most of the time of a write to tmpfs goes to allocating and accounting for 4 kB pages, one by one. Asking
// for each 2 MiB block as one page beforehand avoids that. It is only a hint, and changes no byte of the
// file.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <vector>

namespace fastconv::cpu {

class HugePages {
 public:
  explicit HugePages(int64_t file_size);

  // Call it before writing a range. Returns whether the system still grants them.
  bool prepare(int descriptor, int64_t offset, int64_t size);

 private:
  struct Block {
    std::mutex mutex;  // Held while it is being made huge.
    bool is_tried = false;
  };

  void try_once(int descriptor, size_t block);

  std::vector<Block> blocks_;
  std::atomic<int> failures_{0};
};

}  // namespace fastconv::cpu
