// The CUDA engine: a pipeline in which one thread's reading and writing overlap with its work on the GPU.
//
// The thread reads source bytes into one of two pinned slots. A full slot is submitted to the thread's own
// stream: uploads, one batch of kernels, a download if there is anything to bring back, and an event. The
// thread goes on with the other slot, and waits for the event only when it needs the first again. Transfers
// and kernels of different threads overlap. Within a stream all is in order, so GPU buffers need no guarding.
#include "engine/engine.h"

#include <algorithm>
#include <map>
#include <utility>

#include "cuda/kernels.h"
#include "cuda/runtime.h"

namespace fastconv::cuda {
namespace {

// A plain copy of this size is uploaded straight into place. Smaller ones share an upload and a launch.
constexpr int64_t kDirectBytes = 256 << 10;

// So that the GPU gets started on a long list of tensors that need no reading.
constexpr size_t kMostWaitingTiles = 256;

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

struct Transfer {
  char *dst, *src;
  int64_t bytes;
  cudaMemcpyKind kind;
};

struct Slot {
  explicit Slot(Lender* lender) : input(lender, true), tile(lender, true), faults(lender, true) {}

  Block input, tile, faults;
  Event done = make_event();
  bool is_submitted = false;
  std::vector<TileSink> sinks;  // Of the tiles that were closed while it was being filled.
  bool has_faults = false;      // Only the last of those tiles may have downloaded anything.
};

class Pipeline final : public Engine {
 public:
  Pipeline(Sizes sizes, Lender* lender) : Engine(sizes), lender_(lender) {
    // At once, so that every load asks the lender for the same blocks.
    for (Slot& slot : slots_) {
      slot.input.reserve(sizes.chunk);
      slot.faults.reserve(sizeof(uint32_t));
    }
    input_.reserve(sizes.chunk);
    // A fault ends the job and the engine with it, so the bits are cleared only once.
    faults_.reserve(sizeof(uint32_t));
    check(cudaMemsetAsync(faults_.data(), 0, sizeof(uint32_t), stream_.get()), "clearing a flag");
  }

  Buffer::Kind memory() const override { return Buffer::device; }

  int64_t open(int64_t bytes) override {
    tile_bytes_ = bytes;
    return grown(tile_, bytes);
  }

  Staged stage(int64_t bytes) override {
    if (staged_ + bytes > sizes().chunk) submit();
    char *host = slot().input.data() + staged_, *device = input_.data() + staged_;
    unclaimed_ = {device, host, aligned(bytes), cudaMemcpyHostToDevice};
    staged_ += aligned(bytes);
    return {host, reinterpret_cast<int64_t>(device)};
  }

  int64_t scratch(size_t depth, int64_t bytes) override {
    barrier();
    return grown(scratch_.try_emplace(depth, lender_, false).first->second, bytes);
  }

  void run(const Step& step, bool) override {
    const Copy* copy = std::get_if<Copy>(&step);
    if (!copy || can_overflow(*copy)) can_fault_ = true;
    if (copy) {
      queue(*copy);
    } else {
      queued_.emplace_back(step);
    }
  }

  void barrier() override { queued_.emplace_back(std::vector<Copy>()); }

  void close(TileSink sink) override {
    Slot& filled = slot();
    filled.sinks.push_back(std::move(sink));
    if (tile_bytes_) {
      filled.tile.reserve(tile_.size());
      queued_.emplace_back(Transfer{filled.tile.data(), tile_.data(), tile_bytes_, cudaMemcpyDeviceToHost});
    }
    filled.has_faults = std::exchange(can_fault_, false);
    if (filled.has_faults)
      queued_.emplace_back(
          Transfer{filled.faults.data(), faults_.data(), sizeof(uint32_t), cudaMemcpyDeviceToHost});
    if (tile_bytes_ || filled.has_faults || filled.sinks.size() == kMostWaitingTiles) submit();
  }

  void drain() override {
    if (staged_ || !queued_.empty() || !slot().sinks.empty()) submit();
    finish(slots_[current_]);
    finish(slots_[1 - current_]);
  }

 private:
  // The slot that is being filled.
  Slot& slot() {
    finish(slots_[current_]);
    return slots_[current_];
  }

  int64_t grown(Block& block, int64_t bytes) {
    if (bytes > block.size()) {
      if (block.size()) drain();
      block.reserve(std::max(bytes, sizes().chunk));
    }
    return reinterpret_cast<int64_t>(block.data());
  }

  void queue(const Copy& copy) {
    const std::optional<Transfer> upload = std::exchange(unclaimed_, std::nullopt);
    if (upload && is_plain(copy) && dst_span(copy) >= kDirectBytes) {
      queued_.emplace_back(
          Transfer{reinterpret_cast<char*>(copy.dst), upload->src, dst_span(copy), upload->kind});
      return;
    }
    if (upload && !uploads_.empty() && uploads_.back().src + uploads_.back().bytes == upload->src) {
      uploads_.back().bytes += upload->bytes;
    } else if (upload) {
      uploads_.push_back(*upload);
    }
    if (queued_.empty() || !std::holds_alternative<std::vector<Copy>>(queued_.back())) barrier();
    std::get<std::vector<Copy>>(queued_.back()).push_back(copy);
  }

  void submit() {
    Slot& filled = slot();
    for (const Transfer& upload : uploads_) start(upload);
    for (const Work& work : queued_) std::visit([&](const auto& item) { start(item); }, work);
    check(cudaEventRecord(filled.done.get(), stream_.get()), "recording an event");
    filled.is_submitted = true;
    uploads_.clear();
    queued_.clear();
    staged_ = 0;
    current_ = 1 - current_;
  }

  void start(const Transfer& transfer) {
    check(cudaMemcpyAsync(transfer.dst, transfer.src, transfer.bytes, transfer.kind, stream_.get()),
          transfer.kind == cudaMemcpyHostToDevice ? "uploading" : "downloading");
  }

  void start(const std::vector<Copy>& copies) { launch(copies, faults(), stream_.get()); }

  void start(const Step& step) {
    const auto launch_one = [&](const auto& one) {
      if constexpr (!std::is_same_v<decltype(one), const Copy&>) launch(one, faults(), stream_.get());
    };
    std::visit(launch_one, step);
  }

  uint32_t* faults() const { return reinterpret_cast<uint32_t*>(faults_.data()); }

  // Waits for a slot's work, and hands its tiles to their sinks.
  static void finish(Slot& slot) {
    if (!std::exchange(slot.is_submitted, false)) return;
    check(cudaEventSynchronize(slot.done.get()), "waiting for the GPU");
    const uint32_t faults = std::exchange(slot.has_faults, false) ? load<uint32_t>(slot.faults.data()) : 0;
    const std::vector<TileSink> sinks = std::exchange(slot.sinks, {});
    for (const TileSink& sink : sinks) sink(slot.tile.data(), &sink == &sinks.back() ? faults : 0);
  }

  using Work = std::variant<std::vector<Copy>, Transfer, Step>;

  Lender* lender_;
  Slot slots_[2] = {Slot(lender_), Slot(lender_)};
  Block input_{lender_, false}, tile_{lender_, false}, faults_{lender_, false};
  std::map<size_t, Block> scratch_;
  // After the buffers, so that it is destroyed first: that waits for work which still uses them.
  Stream stream_ = make_stream();

  int current_ = 0;
  int64_t staged_ = 0;                 // Bytes in the current slot.
  std::optional<Transfer> unclaimed_;  // What was staged for the next copy.
  std::vector<Transfer> uploads_;      // Into `input_`. They go ahead of all that is queued.
  std::vector<Work> queued_;
  int64_t tile_bytes_ = 0;
  bool can_fault_ = false;  // Whether a step of the open tile can.
};

}  // namespace
}  // namespace fastconv::cuda

std::unique_ptr<fastconv::Engine> fastconv::cuda_engine(Sizes sizes, Lender* lender) {
  return std::make_unique<cuda::Pipeline>(sizes, lender);
}
