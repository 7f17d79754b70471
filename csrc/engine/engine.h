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

// The size that an engine works in, which follows from the memory budget.
struct Sizes {
  int64_t chunk;  // The most that one `stage` may ask for, and the usual size of a tile.
};

// Hands out pinned and GPU memory that belongs to the host program's allocator. Any thread may call it.
class Lender {
 public:
  virtual ~Lender() = default;

  // Takes back whatever was lent under the same key before.
  virtual char* lend(const void* key, int64_t bytes, bool pinned) = 0;
  virtual void take_back_all() = 0;
};

// One per thread. For each tile: `open`, any number of other calls, then `close`.
class Engine {
 public:
  explicit Engine(Sizes sizes) : sizes_(sizes) {}
  virtual ~Engine() = default;

  Sizes sizes() const { return sizes_; }

  // The kind of memory that its kernels address.
  virtual Buffer::Kind memory() const = 0;

  // Returns the address of a new tile, which may be empty if the results go elsewhere.
  virtual int64_t open(int64_t bytes) = 0;

  // Room for source bytes, which the next step consumes.
  virtual Staged stage(int64_t bytes) = 0;

  // How much more fits beside what is staged already. An engine that is nearly full starts on that first.
  virtual int64_t room_to_stage() { return sizes_.chunk; }

  // Room for intermediate results, until the next call with the same depth.
  virtual int64_t scratch(size_t depth, int64_t bytes) = 0;

  // The address of a box of at most a chunk that many steps read, until the next call. `fill` is asked to
  // put it at an address, unless it is still there from an earlier call.
  int64_t keep(const Matrix& matrix, const Box& box, const std::function<void(int64_t address)>& fill);

  // A step follows those whose results it reads, which must be in scratch. Otherwise steps run in any order.
  // `bypass_cache` says that the result will have left the cache before it is read.
  virtual void run(const Step& step, bool bypass_cache) = 0;

  // The sink is called during this call or a later one, at the latest during `drain`.
  virtual void close(TileSink sink) = 0;

  // Ends a pass. Nothing is kept beyond it, since sources may change and their job may go.
  void drain() {
    kept_.clear();
    finish_tiles();
  }

 private:
  struct Kept {
    const Matrix* matrix;
    Box box;
    int64_t address;
  };

  virtual void finish_tiles() {}

  Sizes sizes_;
  std::vector<Kept> kept_;
  int64_t next_kept_ = 0, kept_end_ = 0;  // The addresses that are left for more.
};

// Enough for any step, and for the wide accesses of a GPU.
constexpr int64_t aligned(int64_t bytes) { return (bytes + 255) / 256 * 256; }

// With a lender, the CPU engine's tiles are in pinned memory, and the CUDA engine allocates nothing itself.
std::unique_ptr<Engine> cpu_engine(const std::string& level, Sizes sizes, Lender* lender);
std::unique_ptr<Engine> cuda_engine(Sizes sizes, Lender* lender);  // On the current device.

}  // namespace fastconv
