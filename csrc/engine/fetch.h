// Brings source elements to where an engine's kernels can address them, a chunk at a time.
#pragma once

#include "engine/engine.h"
#include "host/files.h"

namespace fastconv {

// Uses the engine's scratch from depth 1 on.
class Fetcher {
 public:
  Fetcher(const Job& job, Engine& engine, cpu::Files& files) : job_(job), engine_(engine), files_(files) {}

  // Assembles elements [begin, end) of a tensor at `address`.
  void fill(const Tensor& tensor, int64_t begin, int64_t end, int64_t address, bool bypass_cache);

  // Has the system start reading what a later `fill` of these elements will need.
  void announce(const Tensor& tensor, int64_t begin, int64_t end);

 private:
  void announce(const std::vector<Read>& reads, int64_t begin, int64_t end);

  // `copy` has an offset into the buffer as its source and an address as its destination.
  void fetch(int buffer, Copy copy, size_t depth, bool bypass_cache);
  void fetch_computed(int buffer, Copy copy, size_t depth, bool bypass_cache);

  // Puts a box of a matrix, dense, at `address`. Its inputs take the bytes from `free` on.
  void compute(const Matrix& matrix, const Box& box, int64_t address, int64_t free, size_t depth);
  void gather(const Matrix& matrix, const Box& box, int64_t address, size_t depth);

  const Job& job_;
  Engine& engine_;
  cpu::Files& files_;
};

}  // namespace fastconv
