// The CPU kernels of one instruction set. kernels.cpp is compiled once per level, and levels.cpp chooses.
#pragma once

#include <string>
#include <vector>

#include "core/copy.h"
#include "core/transform.h"

namespace fastconv::cpu {

// A transpose is cut into tiles of this many rows and columns, which threads share out.
constexpr int64_t kTransposeRows = 256, kTransposeColumnBytes = 1024;
constexpr int64_t kTransposeScratchBytes = 512 << 10;

enum class Feature { none, avx2, avx512 };

// Copies return whether a cast overflowed, and transforms their `Fault` bits. With `stream`, stores bypass
// the cache.
struct Level {
  const char* name;
  Feature needs;
  bool (*gather)(const Copy& copy, bool stream);
  bool (*transpose)(const Transpose& copy, int64_t first_tile, int64_t last_tile, bool stream, char* scratch);
  uint32_t (*quantize)(const Quantize& step);
  uint32_t (*dequantize)(const Dequantize& step);
  uint32_t (*merge)(const Merge& step);
};

// The levels that this CPU can run, best first.
std::vector<const Level*> supported_levels();

// Throws std::invalid_argument unless the level is supported.
const Level& level_named(const std::string& name);

int64_t tile_count(const Transpose& copy);

// Runs a copy between addresses on the calling thread, and returns whether a cast overflowed.
bool run(const Level& level, const Copy& copy, bool stream);

// The same for several copies, on up to `threads` threads.
bool run_parallel(const Level& level, const std::vector<Copy>& copies, int threads);

uint32_t run_parallel(const Level& level, const Quantize& step, int threads);

}  // namespace fastconv::cpu
