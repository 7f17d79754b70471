// The CPU engine: every step runs at once, on a chunk that the read has just left in cache.
#include "engine/engine.h"

#include <algorithm>
#include <map>

#include "cpu/kernels.h"
#include "host/memory.h"

namespace fastconv {
namespace {

class CpuEngine final : public Engine {
 public:
  CpuEngine(const cpu::Level& level, Sizes sizes, Lender* lender)
      : Engine(sizes), level_(level), lender_(lender) {}

  Buffer::Kind memory() const override { return Buffer::host; }

  int64_t open(int64_t bytes) override {
    faults_ = 0;
    if (bytes > tile_bytes_) {
      tile_bytes_ = std::max(bytes, sizes().chunk);
      data_ = lender_ ? lender_->lend(this, tile_bytes_, true) : tile_.reserve(tile_bytes_);
    }
    return reinterpret_cast<int64_t>(data_);
  }

  Staged stage(int64_t) override {
    char* data = chunk_.reserve(sizes().chunk);
    return {data, reinterpret_cast<int64_t>(data)};
  }

  int64_t scratch(size_t depth, int64_t bytes) override {
    return reinterpret_cast<int64_t>(scratch_[depth].reserve(std::max(bytes, sizes().chunk)));
  }

  void run(const Step& step, bool bypass_cache) override {
    if (const auto* copy = std::get_if<Copy>(&step))
      faults_ |= cpu::run(level_, *copy, bypass_cache) ? kOverflowed : 0u;
    if (const auto* quantize = std::get_if<Quantize>(&step)) faults_ |= level_.quantize(*quantize);
    if (const auto* dequantize = std::get_if<Dequantize>(&step)) faults_ |= level_.dequantize(*dequantize);
    if (const auto* merge = std::get_if<Merge>(&step)) faults_ |= level_.merge(*merge);
  }

  void close(TileSink sink) override { sink(data_, faults_); }

 private:
  const cpu::Level& level_;
  Lender* lender_;
  cpu::Scratch tile_, chunk_;
  std::map<size_t, cpu::Scratch> scratch_;
  char* data_ = nullptr;
  int64_t tile_bytes_ = 0;
  uint32_t faults_ = 0;
};

}  // namespace

std::unique_ptr<Engine> cpu_engine(const std::string& level, Sizes sizes, Lender* lender) {
  return std::make_unique<CpuEngine>(cpu::level_named(level), sizes, lender);
}

}  // namespace fastconv
