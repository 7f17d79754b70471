// Making one tile: fetching it, quantizing it, and putting the results where its targets are.
#pragma once

#include "engine/fetch.h"

namespace fastconv {

// What a tile contributes to one of its tensor's targets.
struct Part {
  int64_t offset, size;  // Within the tensor's bytes in that target.
  // Where the bytes are for a target outside the engine's memory: in the engine's tile, or in host memory.
  std::optional<int64_t> in_tile;
  const char* in_memory;
};

// Opens a tile on the engine and queues its steps. `band` is the address of the band, if there is one.
// A tile that only fills the band has no parts.
std::vector<Part> assemble(const Job& job, const Tile& tile, int64_t band, Engine& engine, Inputs& inputs);

}  // namespace fastconv
