// What a worker thread needs from a back end in order to make tiles.
#pragma once

#include <functional>
#include <variant>

#include "engine/job.h"

namespace fastconv {

using Step = std::variant<Copy, Quantize, Dequantize, Merge>;

// Receives a finished tile in host memory, which stays valid only during the call, and its `Fault` bits.
using TileSink = std::function<void(const char* data, uint32_t faults)>;

// The same bytes as the host fills them and as kernels address them.
struct Staged {
  char* host;
  int64_t address;
};

// The sizes that an engine works in, which follow from its memory budget.
struct Sizes {
  int64_t chunk;       // The most that one `stage` may ask for.
  int64_t tile;        // The preferred tile.
  int64_t large_tile;  // The limit for tiles that gain from being large: transposes.
};

// One per thread. For each tile: `open`, any number of other calls, then `close`.
class Engine {
 public:
  virtual ~Engine() = default;

  virtual Sizes sizes() const = 0;

  // The kind of memory that its kernels address.
  virtual Buffer::Kind memory() const = 0;

  // Returns the address of a new tile, which may be empty if the results go elsewhere.
  virtual int64_t open(int64_t bytes) = 0;

  // Room for source bytes, which the next copy consumes.
  virtual Staged stage(int64_t bytes) = 0;

  // Room for intermediate results, until the next call with the same depth.
  virtual int64_t scratch(size_t depth, int64_t bytes) = 0;

  // Steps run in order, except that copies in a row may overtake each other. `bypass_cache` says that the
  // result will have left the cache before it is read.
  virtual void run(const Step& step, bool bypass_cache) = 0;

  // The sink is called during this call or a later one, at the latest during `drain`.
  virtual void close(TileSink sink) = 0;
  virtual void drain() = 0;
};

// No engine works in less.
constexpr int64_t kLeastBudget = 64 << 10;

// Enough for any step, and for the wide accesses of a GPU.
constexpr int64_t aligned(int64_t bytes) { return (bytes + 255) / 256 * 256; }

std::unique_ptr<Engine> cpu_engine(const std::string& level, int64_t budget);
std::unique_ptr<Engine> cuda_engine(int64_t budget);  // On the current device.

}  // namespace fastconv
