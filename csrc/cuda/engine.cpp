// The CUDA engine: a pipeline in which one thread's reading and writing overlap with its work on the GPU.
//
// The thread reads source bytes into one of two pinned slots. A full slot is submitted to the thread's own
// stream: uploads, the kernels of all its tiles, a download if there is anything to bring back, and an event.
// The thread goes on with the other slot, and waits for the event only when it needs the first again.
// Transfers and kernels of different threads overlap. Within a stream all is in order, so a slot's work may
// reuse the GPU buffers of the one before.
#include "engine/engine.h"

#include <algorithm>
#include <map>
#include <utility>

#include "cuda/kernels.h"
#include "cuda/runtime.h"
#include "cuda/schedule.h"

namespace fastconv::cuda {
namespace {

// A plain copy of this size is uploaded straight into place. Smaller ones share an upload and a launch.
constexpr int64_t kDirectBytes = 256 << 10;

// So that the GPU gets started on a long list of tensors that need no reading.
constexpr size_t kMostWaitingTiles = 256;

// Tiles take turns with these words, so that a fault names its tensor although a slot holds many.
constexpr int64_t kFaultBytes = kMostWaitingTiles * sizeof(uint32_t);

// A slot with less than this share left is not worth cutting a box for.
constexpr int64_t kFullShare = 32;

// Pinned or GPU memory that only grows. Growing loses its contents, and nothing may still be using them.
class Block {
 public:
  Block(Lender* lender, bool pinned) : lender_(lender), pinned_(pinned) {}

  char* data() const { return data_; }
  int64_t size() const { return size_; }

  void reserve(int64_t bytes) {
    if (bytes <= size_) return;
    size_ = 0;
    own_pinned_.reset();
    own_device_.reset();
    if (lender_) {
      data_ = lender_->lend(this, bytes, pinned_);
    } else if (pinned_) {
      data_ = (own_pinned_ = allocate_pinned(bytes)).get();
    } else {
      data_ = (own_device_ = allocate_device(bytes)).get();
    }
    size_ = bytes;
  }

 private:
  Lender* lender_;
  bool pinned_;
  PinnedMemory own_pinned_;
  DeviceMemory own_device_;
  char* data_ = nullptr;
  int64_t size_ = 0;
};

struct Slot {
  explicit Slot(Lender* lender) : input(lender, true), tile(lender, true), faults(lender, true) {}

  struct Closed {
    TileSink sink;
    size_t fault_word;
  };

  Block input, tile, faults;
  Event done = make_event();
  bool is_submitted = false;
  std::vector<Closed> tiles;  // That were closed while it was being filled. Only the last may be downloaded.
  bool has_faults = false;    // Whether any of them can.
};

class Pipeline final : public Engine {
 public:
  Pipeline(Sizes sizes, Lender* lender) : Engine(sizes), lender_(lender) {
    // At once, so that every load asks the lender for the same blocks.
    for (Slot& slot : slots_) {
      slot.input.reserve(sizes.chunk);
      slot.faults.reserve(kFaultBytes);
    }
    input_.reserve(sizes.chunk);
    // A fault ends the job and the engine with it, so the bits are cleared only once.
    faults_.reserve(kFaultBytes);
    check(cudaMemsetAsync(faults_.data(), 0, kFaultBytes, stream_.get()), "clearing a flag");
  }

  Buffer::Kind memory() const override { return Buffer::device; }

  int64_t open(int64_t bytes) override {
    tile_bytes_ = bytes;
    fault_word_ = (fault_word_ + 1) % kMostWaitingTiles;
    return grown(tile_, bytes);
  }

  Staged stage(int64_t bytes) override {
    if (staged_ + bytes > sizes().chunk) submit();
    char *host = slot().input.data() + staged_, *device = input_.data() + staged_;
    unclaimed_ = {device, host, aligned(bytes), cudaMemcpyHostToDevice};
    staged_ += aligned(bytes);
    return {host, reinterpret_cast<int64_t>(device)};
  }

  int64_t room_to_stage() override {
    if (sizes().chunk - staged_ < sizes().chunk / kFullShare) submit();
    return sizes().chunk - staged_;
  }

  int64_t scratch(size_t depth, int64_t bytes) override {
    Block& block = scratch_.try_emplace(depth, lender_, false).first->second;
    const int64_t address = grown(block, bytes);
    return schedule_.take_scratch(depth, address, block.size(), bytes);
  }

  void run(const Step& step, bool) override {
    const std::optional<Transfer> upload = std::exchange(unclaimed_, std::nullopt);
    const Copy* copy = std::get_if<Copy>(&step);
    if (upload && copy && is_plain(*copy) && dst_span(*copy) >= kDirectBytes)
      return schedule_.add(
          Transfer{reinterpret_cast<char*>(copy->dst), upload->src, dst_span(*copy), upload->kind});
    if (upload) add_upload(*upload);
    const bool can_fault = !copy || can_overflow(*copy);
    can_fault_ |= can_fault;
    schedule_.add(step, can_fault ? reinterpret_cast<uint32_t*>(faults_.data()) + fault_word_ : nullptr);
  }

  void close(TileSink sink) override {
    Slot& filled = slot();
    filled.tiles.push_back({std::move(sink), fault_word_});
    filled.has_faults |= std::exchange(can_fault_, false);
    if (tile_bytes_) filled.tile.reserve(tile_.size());
    if (tile_bytes_ || filled.tiles.size() == kMostWaitingTiles) submit(tile_bytes_);
  }

 private:
  void finish_tiles() override {
    if (staged_ || !schedule_.empty() || !slot().tiles.empty()) submit();
    finish(slots_[current_]);
    finish(slots_[1 - current_]);
  }

  // The slot that is being filled.
  Slot& slot() {
    finish(slots_[current_]);
    return slots_[current_];
  }

  int64_t grown(Block& block, int64_t bytes) {
    if (bytes > block.size()) {
      if (block.size()) finish_tiles();
      block.reserve(std::max(bytes, sizes().chunk));
    }
    return reinterpret_cast<int64_t>(block.data());
  }

  void add_upload(const Transfer& upload) {
    if (!uploads_.empty() && uploads_.back().src + uploads_.back().bytes == upload.src) {
      uploads_.back().bytes += upload.bytes;
    } else {
      uploads_.push_back(upload);
    }
  }

  // `tile_bytes` of the tile are downloaded afterwards.
  void submit(int64_t tile_bytes = 0) {
    Slot& filled = slot();
    for (const Transfer& upload : uploads_) upload.start(stream_.get());
    schedule_.start(stream_.get());
    if (tile_bytes) download(filled.tile, tile_, tile_bytes);
    if (filled.has_faults) download(filled.faults, faults_, kFaultBytes);
    check(cudaEventRecord(filled.done.get(), stream_.get()), "recording an event");
    filled.is_submitted = true;
    uploads_.clear();
    staged_ = 0;
    current_ = 1 - current_;
  }

  void download(const Block& to, const Block& from, int64_t bytes) {
    Transfer{to.data(), from.data(), bytes, cudaMemcpyDeviceToHost}.start(stream_.get());
  }

  // Waits for a slot's work, and hands its tiles to their sinks.
  static void finish(Slot& slot) {
    if (!std::exchange(slot.is_submitted, false)) return;
    check(cudaEventSynchronize(slot.done.get()), "waiting for the GPU");
    const bool has_faults = std::exchange(slot.has_faults, false);
    for (const auto& [sink, word] : std::exchange(slot.tiles, {}))
      sink(slot.tile.data(), has_faults ? load<uint32_t>(slot.faults.data() + word * sizeof(uint32_t)) : 0);
  }

  Lender* lender_;
  Slot slots_[2] = {Slot(lender_), Slot(lender_)};
  Block input_{lender_, false}, tile_{lender_, false}, faults_{lender_, false};
  std::map<size_t, Block> scratch_;
  // After the buffers, so that it is destroyed first: that waits for work which still uses them.
  Stream stream_ = make_stream();

  int current_ = 0;
  int64_t staged_ = 0;                 // Bytes in the current slot.
  std::optional<Transfer> unclaimed_;  // What was staged for the next step.
  std::vector<Transfer> uploads_;      // Into `input_`. They go ahead of the schedule.
  Schedule schedule_;

  // Of the open tile.
  int64_t tile_bytes_ = 0;
  size_t fault_word_ = 0;
  bool can_fault_ = false;
};

}  // namespace
}  // namespace fastconv::cuda

std::unique_ptr<fastconv::Engine> fastconv::cuda_engine(Sizes sizes, Lender* lender) {
  return std::make_unique<cuda::Pipeline>(sizes, lender);
}
