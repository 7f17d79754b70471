// The CUDA engine: a pipeline in which reading, upload, kernels, download and writing all overlap.
//
// The thread reads source bytes into a ring of pinned slots. A full slot is uploaded on one stream and
// consumed by one batch of kernels on a second. A finished tile is downloaded on a third, and is handed to
// the sink only when the next tile has been queued. Events guard the reuse of every buffer.
#include "engine/engine.h"

#include <algorithm>
#include <map>

#include "cuda/kernels.h"
#include "cuda/runtime.h"

namespace fastconv::cuda {
namespace {

constexpr int kInputSlots = 3, kTileSlots = 2;

// A tile's buffer starts with its fault bits, so one download brings both.
constexpr int64_t kHeaderBytes = aligned(sizeof(uint32_t));

// A pinned buffer and its twin on the device.
struct Slot {
  PinnedMemory host;
  DeviceMemory device;
  Event handed_over = make_event();  // From one stream to the next.
  Event free = make_event();

  // Allocates on first use, since pinning is slow. The slot must be free.
  void reserve(int64_t bytes) {
    if (bytes <= size) return;
    size = 0;
    host.reset();
    device.reset();
    host = allocate_pinned(bytes);
    device = allocate_device(bytes);
    size = bytes;
  }

  void wait() const { check(cudaEventSynchronize(free.get()), "waiting for the GPU"); }

  int64_t size = 0;
};

class Pipeline final : public Engine {
 public:
  explicit Pipeline(int64_t budget) {
    sizes_.chunk = sizes_.tile = aligned(std::min<int64_t>(budget / 12, 4 << 20));
    // Beside the input ring there are two chunks of scratch, two tiles, and a quantizer's input.
    sizes_.large_tile =
        std::min<int64_t>((budget - (kInputSlots + 2) * sizes_.chunk) / 3 - 4 * kHeaderBytes, 32 << 20);
  }

  Sizes sizes() const override { return sizes_; }
  Buffer::Kind memory() const override { return Buffer::device; }

  int64_t open(int64_t bytes) override {
    Slot& slot = tiles_[tile_];
    slot.reserve(kHeaderBytes + (bytes ? std::max(bytes, sizes_.tile) : 0));
    check(cudaMemsetAsync(slot.device.get(), 0, sizeof(uint32_t), compute_.get()), "clearing a flag");
    tile_bytes_ = bytes;
    return reinterpret_cast<int64_t>(slot.device.get()) + kHeaderBytes;
  }

  Staged stage(int64_t bytes) override {
    if (staged_ + bytes > sizes_.chunk) submit();
    Slot& slot = inputs_[input_];
    if (staged_ == 0) {
      slot.wait();
      slot.reserve(sizes_.chunk);
    }
    const Staged staged{slot.host.get() + staged_, reinterpret_cast<int64_t>(slot.device.get()) + staged_};
    staged_ += aligned(bytes);
    return staged;
  }

  int64_t scratch(size_t depth, int64_t bytes) override {
    auto& [memory, size] = scratch_[depth];
    if (bytes > size) {
      submit();
      check(cudaStreamSynchronize(compute_.get()), "waiting for the GPU");
      size = 0;
      memory.reset();
      memory = allocate_device(std::max(bytes, sizes_.chunk));
      size = std::max(bytes, sizes_.chunk);
    }
    queued_.emplace_back();  // Copies into the scratch must not join a batch that still reads from it.
    return reinterpret_cast<int64_t>(memory.get());
  }

  void run(const Step& step, bool) override {
    const Copy* copy = std::get_if<Copy>(&step);
    if (!copy || queued_.empty() || queued_.back().index() != 0) queued_.emplace_back();
    std::visit(
        [&](const auto& work) {
          if constexpr (std::is_same_v<decltype(work), const Copy&>)
            std::get<0>(queued_.back()).push_back(work);
          else
            queued_.back() = work;
        },
        step);
  }

  void close(TileSink sink) override {
    submit();
    Slot& slot = tiles_[tile_];
    order(compute_.get(), slot.handed_over, download_.get());
    check(cudaMemcpyAsync(slot.host.get(), slot.device.get(), kHeaderBytes + tile_bytes_,
                          cudaMemcpyDeviceToHost, download_.get()),
          "downloading a tile");
    check(cudaEventRecord(slot.free.get(), download_.get()), "recording an event");
    drain();
    pending_ = {std::move(sink), &slot};
    tile_ = (tile_ + 1) % kTileSlots;
  }

  void drain() override {
    if (!pending_) return;
    const auto [sink, slot] = std::move(*pending_);
    pending_.reset();
    slot->wait();
    sink(slot->host.get() + kHeaderBytes, load<uint32_t>(slot->host.get()));
  }

 private:
  // Uploads the current input slot, if it holds anything, and launches what is queued.
  void submit() {
    Slot& slot = inputs_[input_];
    if (staged_) {
      check(
          cudaMemcpyAsync(slot.device.get(), slot.host.get(), staged_, cudaMemcpyHostToDevice, upload_.get()),
          "uploading");
      order(upload_.get(), slot.handed_over, compute_.get());
    }
    uint32_t* faults = reinterpret_cast<uint32_t*>(tiles_[tile_].device.get());
    for (const Launch& work : queued_)
      std::visit([&](const auto& step) { launch(step, faults, compute_.get()); }, work);
    queued_.clear();
    if (!staged_) return;
    check(cudaEventRecord(slot.free.get(), compute_.get()), "recording an event");
    staged_ = 0;
    input_ = (input_ + 1) % kInputSlots;
  }

  using Launch = std::variant<std::vector<Copy>, Quantize, Dequantize, Merge>;

  Sizes sizes_;
  Slot inputs_[kInputSlots], tiles_[kTileSlots];
  std::map<size_t, std::pair<DeviceMemory, int64_t>> scratch_;
  // After the buffers, so that they are destroyed first: that waits for work which still uses the buffers.
  Stream upload_ = make_stream(), compute_ = make_stream(), download_ = make_stream();
  int input_ = 0, tile_ = 0;
  int64_t staged_ = 0, tile_bytes_ = 0;
  std::vector<Launch> queued_;
  std::optional<std::pair<TileSink, const Slot*>> pending_;
};

}  // namespace
}  // namespace fastconv::cuda

std::unique_ptr<fastconv::Engine> fastconv::cuda_engine(int64_t budget) {
  return std::make_unique<cuda::Pipeline>(budget);
}
