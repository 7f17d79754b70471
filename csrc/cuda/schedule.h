// The work of one slot, put into as few launches as its dependencies allow.
//
// Steps are sorted into waves. Those of a wave are independent, so the ones that share a kernel share a
// launch, whichever tiles they belong to. Only scratch ties steps together: each goes into the first wave
// after those that wrote what it reads. Scratch is handed out round a ring, so that a tile seldom waits for
// the one before.
#pragma once

#include <initializer_list>
#include <map>

#include "cuda/kernels.h"
#include "cuda/runtime.h"
#include "engine/engine.h"

namespace fastconv::cuda {

struct Transfer {
  char *dst, *src;
  int64_t bytes;
  cudaMemcpyKind kind;

  void start(cudaStream_t stream) const;
};

class Schedule {
 public:
  bool empty() const { return waves_.empty(); }

  // Takes `bytes` of the `size` at `address`, which serve this depth. What it took before is given up.
  int64_t take_scratch(size_t depth, int64_t address, int64_t size, int64_t bytes);

  void add(const Transfer& upload);
  void add(const Step& step, uint32_t* faults);

  // Queues everything on the stream, and is empty again.
  void start(cudaStream_t stream);

 private:
  struct Wave {
    std::vector<Transfer> uploads;
    std::map<uint32_t*, std::vector<Copy>> copies;  // By their word of faults. Most have none.
    std::vector<Task<Quantize>> quantizes;
    std::vector<Task<Dequantize>> dequantizes;
    std::vector<Task<Merge>> merges;
  };

  // The scratch of one depth. Waves are counted from 0.
  struct Ring {
    int64_t begin = 0, next = 0;  // This round has handed out the addresses between them.
    size_t writable = 0;          // The first wave after all that use the last round.
    size_t idle = 0;              // The first wave after all that use any round.
    std::map<int64_t, size_t>
        readable;  // By the start of each piece: the first wave after those that write it.

    size_t& readable_at(int64_t address) { return std::prev(readable.upper_bound(address))->second; }
  };

  using Addresses = std::initializer_list<int64_t>;

  // Finds the wave for a step whose operands begin at these addresses, and notes what it does to scratch.
  Wave& place(Addresses reads, Addresses writes, size_t earliest);
  Ring* ring_at(int64_t address);

  std::vector<Wave> waves_;
  std::map<size_t, Ring> rings_;
};

}  // namespace fastconv::cuda
