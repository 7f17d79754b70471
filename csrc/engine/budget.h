// How the memory limit is divided for one job.
#pragma once

#include "engine/spans.h"

namespace fastconv {

// The largest chunks. On the CPU one must stay in cache, and for a GPU it must make up for its driver calls.
constexpr int64_t kCpuChunk = 1 << 20, kGpuChunk = 4 << 20;

// What the caller allows.
struct Limits {
  int threads;
  int64_t memory;       // For the buffers of all threads together.
  Buffer::Kind engine;  // The memory that the engine's kernels address.
  int64_t largest_chunk;
};

struct Budget {
  int threads;
  Sizes sizes;        // Of each thread's engine.
  int64_t band;       // The most that the band may take.
  int64_t window;     // For each thread, to fetch slow sources and the rows of siblings ahead into.
  int windows;        // With two, one is filled while the other is used.
  int64_t turn;       // The bytes of tiles that a thread takes at once.
  int64_t long_turn;  // Or up to this many, which it fetches a window at a time.
  bool is_remote;     // Whether any source is.
};

Budget budget_for(const Job& job, const Limits& limits, bool with_band, bool with_siblings);

// No more threads than the spans can keep busy.
int threads_for(const Job& job, const std::vector<Span>& spans, const Limits& limits, const Budget& budget);

// The bytes of tiles that a thread takes at once: a long turn, if that leaves some for every thread.
int64_t turn_for(const Job& job, const std::vector<Span>& spans, int threads, const Budget& budget);

// Whether the spans together are no more work than a tile.
bool is_one_tile(const Job& job, const std::vector<Span>& spans, const Budget& budget);

// How many files one of so many threads may keep open.
size_t most_open_files(int threads);

}  // namespace fastconv
