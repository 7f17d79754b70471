#include "engine/workers.h"

#include <algorithm>
#include <thread>

#include "core/errors.h"
#include "cuda/kernels.h"
#include "engine/fetch.h"
#include "host/crc32.h"
#include "host/memory.h"

namespace fastconv {
namespace {

// Tiles leave in blocks of this size, so that the write finds in cache what the checksum has just read.
constexpr int64_t kWriteBytes = 1 << 20;

// A budget is better spent on a few threads with decent tiles than on many with tiny ones.
constexpr int64_t kThreadBytes = 2 << 20;

// What a tile contributes to each of its tensor's targets.
struct Parts {
  size_t count = 0;
  int64_t offsets[3], sizes[3];
  int64_t places[3];  // Within the engine's tile, or -1 if the kernels write straight to the target.
};

QuantizedTile size_of(const Tensor& tensor, int64_t count) {
  if (tensor.quantization) return quantized_size(*tensor.quantization, tensor.element, count, tensor.row);
  return {{count * width_of(tensor.element), 0, 0}, 0};
}

Parts make_tile(const Job& job, const Tile& tile, Engine& engine, cpu::Files& files) {
  const Tensor& tensor = job.tensors()[tile.tensor];
  const int64_t count = tile.end - tile.begin;
  const QuantizedTile before = size_of(tensor, tile.begin), size = size_of(tensor, count);
  Parts parts;
  int64_t addresses[3], buffered = 0;
  for (size_t& p = parts.count; p < 3 && size.bytes[p]; ++p) {
    const Buffer* target = tensor.targets.empty() ? nullptr : &job.buffers()[tensor.targets[p].buffer];
    const bool direct = target && target->kind != Buffer::file;
    require(!direct || target->kind == engine.memory(), "a target is in another device's memory");
    parts.offsets[p] = before.bytes[p];
    parts.sizes[p] = size.bytes[p];
    parts.places[p] = direct ? -1 : buffered;
    addresses[p] = direct ? target->address + tensor.targets[p].offset + before.bytes[p] : 0;
    if (direct && target->kind == Buffer::host) cpu::populate(addresses[p], size.bytes[p]);
    buffered += direct ? 0 : aligned(size.bytes[p]);
  }
  const int64_t start = engine.open(buffered);
  for (size_t p = 0; p < parts.count; ++p) {
    if (parts.places[p] >= 0) addresses[p] = start + parts.places[p];
  }

  const int64_t bytes = aligned(count * width_of(tensor.element));
  const int64_t weights = tensor.quantization ? engine.scratch(0, bytes + size.between) : addresses[0];
  Fetcher(job, engine, files).fill(tensor, tile.begin, tile.end, weights, bytes > 4 * engine.sizes().tile);
  if (tensor.quantization) {
    for (const Quantize& step : quantize_steps(*tensor.quantization, tensor.element, count, tensor.row,
                                               weights, addresses, weights + bytes)) {
      engine.run(step, false);
    }
  }
  return parts;
}

}  // namespace

Workers::Workers(std::string level, int device, int threads, int64_t max_memory)
    : level_(std::move(level)),
      device_(device),
      threads_(int(std::clamp<int64_t>(max_memory / kThreadBytes, 1, std::max(threads, 1)))),
      budget_(std::max(max_memory / threads_, kLeastBudget)) {}

void Workers::release() {
#ifdef FASTCONV_CUDA
  if (device_ < 0 || idle_.empty()) return idle_.clear();
  // On a thread of its own, so that the caller's current device is neither changed nor initialised.
  std::thread([&] {
    try {
      cuda::select_device(device_);
    } catch (const CudaError&) {  // Freeing is still worth trying.
    }
    idle_.clear();
  }).join();
#endif
  idle_.clear();
}

std::unique_ptr<Engine> Workers::take_engine() {
#ifdef FASTCONV_CUDA
  if (device_ >= 0) cuda::select_device(device_);
#else
  require(device_ < 0, "this build has no CUDA back end");
#endif
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    std::unique_ptr<Engine> engine = std::move(idle_.back());
    idle_.pop_back();
    return engine;
  }
#ifdef FASTCONV_CUDA
  if (device_ >= 0) return cuda_engine(budget_);
#endif
  return cpu_engine(level_, budget_);
}

void Workers::make_tiles(const Job& job, const PartSink& sink, const Progress& progress) {
  TileQueue queue(job, threads_);
  std::atomic<int64_t> done{0};
  const auto work = [&](const cpu::Stop& stop) {
    cpu::Files files(job.buffers());
    std::unique_ptr<Engine> engine = take_engine();
    std::vector<Tile> coming;
    for (std::optional<Tile> tile; !stop && (tile = queue.next(engine->sizes(), tile, &coming));) {
      for (const auto& [tensor, begin, end] : coming)
        Fetcher(job, *engine, files).announce(job.tensors()[tensor], begin, end);
      const Parts parts = make_tile(job, *tile, *engine, files);
      engine->close([&, parts, tensor = tile->tensor](const char* data, uint32_t faults) {
        if (faults) throw BadValue(tensor, faults);
        for (size_t p = 0; p < parts.count; ++p) {
          if (parts.places[p] >= 0)
            sink(tensor, p, parts.offsets[p], data + parts.places[p], parts.sizes[p], files);
          done += parts.sizes[p];
        }
      });
    }
    if (stop) return;  // The engine may have work in flight, so it is destroyed instead of kept.
    engine->drain();
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(engine));
  };
  cpu::run_workers(threads_, work, [&] { progress(done); });
}

std::vector<uint32_t> Workers::write(const Job& job, bool checksums, bool write_back,
                                     const Progress& progress) {
  for (const Tensor& tensor : job.tensors()) require(!tensor.targets.empty(), "a tensor has no target");
  std::vector<std::mutex> busy(job.buffers().size());
  std::vector<std::atomic<uint32_t>> crcs(job.tensors().size());
  const bool accelerated = level_ != "portable";
  const auto sink = [&](size_t index, size_t part, int64_t offset, const char* data, int64_t size,
                        cpu::Files& files) {
    const Tensor& tensor = job.tensors()[index];
    const auto [file, start] = tensor.targets[part];
    for (int64_t at = 0; at < size; at += kWriteBytes) {
      const int64_t block = std::min(kWriteBytes, size - at);
      if (checksums && !tensor.quantization) {
        const int64_t following = tensor.count * width_of(tensor.element) - offset - at - block;
        crcs[index] ^= cpu::crc32_contribution(cpu::crc32(data + at, block, accelerated), following);
      }
      files.write(file, start + offset + at, block, data + at, busy[file]);
    }
    if (write_back) files.start_write_back(file, start + offset, size);
  };
  make_tiles(job, sink, progress);
  return {crcs.begin(), crcs.end()};
}

std::vector<ScaleSummary> Workers::summarize(const Job& job, const Progress& progress) {
  for (const Tensor& tensor : job.tensors()) {
    require(tensor.targets.empty() && tensor.quantization && tensor.quantization->scheme.cell.bytes == 0,
            "a tensor has more results than its scales");
  }
  std::vector<ScaleSummary> summaries(job.tensors().size());
  std::mutex mutex;
  const auto sink = [&](size_t index, size_t, int64_t, const char* data, int64_t size, cpu::Files&) {
    const std::lock_guard lock(mutex);
    summaries[index].add(data, size / 4);
  };
  make_tiles(job, sink, progress);
  return summaries;
}

}  // namespace fastconv
