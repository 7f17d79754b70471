#include "engine/workers.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/errors.h"
#include "cuda/kernels.h"
#include "engine/tiles.h"
#include "host/crc32.h"

namespace fastconv {
namespace {

// Tiles leave in blocks of this size, so that the write finds in cache what the checksum has just read.
constexpr int64_t kWriteBytes = 1 << 20;

// The first engine holds the band, as scratch at a depth that no tile reaches.
constexpr size_t kBandDepth = SIZE_MAX;

}  // namespace

// One job: a pass over the tensors that need no band, then two passes for each band.
class Workers::Run {
 public:
  Run(Workers& workers, const Job& job, const PartSink& sink, const Progress& progress)
      : workers_(workers), job_(job), sink_(sink), progress_(progress) {}

  void make(const Route& route) {
    make_straight(route.straight);
    make_banded(route.banded);
  }

 private:
  // The sources of `following` are announced, so that a disk reads them meanwhile.
  struct Pass {
    std::vector<Span> spans, following;
  };

  // Replaces a finished pass with the next. False if there is none.
  using Advance = std::function<bool(Pass&)>;

  void make_straight(const std::vector<Span>& spans) {
    if (spans.empty()) return;
    const Budget& budget = workers_.budget_;
    // A program that reads scalars one by one should not pay for a thread each time.
    const bool is_tiny =
        workers_.device_ < 0 && !workers_.lender_ && budget.window == 0 && is_one_tile(job_, spans, budget);
    const int threads = is_tiny ? 1 : threads_for(job_, spans, workers_.limits_, budget);
    run_passes(threads, !is_tiny, {spans, {}}, [](Pass&) { return false; });
  }

  void make_banded(const std::vector<Span>& spans) {
    if (spans.empty()) return;
    Bands bands(job_, spans, workers_.budget_.band);
    on_threads(1,
               [&](const cpu::Stop&) { band_ = workers_.engine_of(0).scratch(kBandDepth, bands.bytes()); });
    const auto advance = [&](Pass& pass) {
      const bool has_filled_band = pass.spans[0].in_source_order;
      if (has_filled_band) {
        for (Span& span : pass.spans) span.in_source_order = false;
        pass.following = bands.next();
      } else {
        pass.spans = std::exchange(pass.following, {});
      }
      return !pass.spans.empty();
    };
    run_passes(threads_for(job_, spans, workers_.limits_, workers_.budget_), true, {bands.next(), {}},
               advance);
  }

  // The same threads run all passes, since starting and ending one holds up the page faults of the others.
  void run_passes(int threads, bool is_supervised, Pass pass, const Advance& advance) {
    const Budget& budget = workers_.budget_;
    const auto turn_bytes = [&] { return turn_for(job_, pass.spans, threads, budget); };
    std::optional<TileQueue> queue(std::in_place, job_, pass.spans, threads, turn_bytes());
    const auto start_next = [&] {
      if (!advance(pass)) return false;
      queue.emplace(job_, pass.spans, threads, turn_bytes());
      return true;
    };
    cpu::Meeting meeting(threads);
    std::atomic<int> started{0};
    const auto work = [&](const cpu::Stop& stop) {
      const int thread = started++;
      Engine& engine = workers_.engine_of(thread);
      Inputs inputs(job_.buffers(), budget, most_open_files(threads));
      OutputFiles files(0, [](cpu::OutputFile& file) { file.close(); });
      Fetcher fetcher(job_, engine, inputs);
      do {
        if (thread == 0) fetcher.announce(all_tiles(pass.following));
        TileQueue::Turn turn;
        const auto next = [&] {
          if (!queue->next(turn)) return std::vector<Tile>();
          fetcher.announce(turn.coming);
          return turn.tiles;
        };
        fetcher.with_prefetch(stop, next, [&](const Tile& tile) { make(tile, engine, inputs, files); });
        if (stop) return;
        engine.drain();
      } while (meeting.attend(stop, start_next));
      if (!stop) files.clear();
    };
    is_supervised ? on_threads(threads, work) : cpu::run_workers(1, work);
  }

  void make(const Tile& tile, Engine& engine, Inputs& inputs, OutputFiles& files) {
    engine.close([this, &files, tensor = tile.span->tensor,
                  parts = assemble(job_, tile, band_, engine, inputs)](const char* data, uint32_t faults) {
      if (faults) throw BadValue(tensor, faults);
      for (size_t result = 0; result < parts.size(); ++result) {
        const Part& part = parts[result];
        const char* bytes = part.in_tile ? data + *part.in_tile : part.in_memory;
        if (bytes) sink_(tensor, result, part, bytes, files);
        done_ += part.size;
      }
    });
  }

  std::vector<Tile> all_tiles(const std::vector<Span>& spans) const {
    std::vector<Tile> tiles;
    for (const Span& span : spans) {
      for (int64_t begin = span.begin; begin < span.end; begin = tiles.back().end)
        tiles.push_back(tile_at(job_, span, begin));
    }
    return tiles;
  }

  void on_threads(int count, const std::function<void(const cpu::Stop&)>& work) {
    cpu::run_workers(count, work, [&] { progress_(done_); });
  }

  Workers& workers_;
  const Job& job_;
  const PartSink& sink_;
  const Progress& progress_;
  int64_t band_ = 0;  // Its address.
  std::atomic<int64_t> done_{0};
};

Workers::Workers(std::string level, int device, int threads, int64_t max_memory,
                 std::unique_ptr<Lender> lender)
    : level_(std::move(level)), device_(device), lender_(std::move(lender)) {
  const bool feeds_gpu = device >= 0 || lender_;
  limits_ = {std::max(threads, 1), max_memory, device < 0 ? Buffer::host : Buffer::device,
             feeds_gpu ? kGpuChunk : kCpuChunk};
}

void Workers::release() {
  destroy_engines();
  if (lender_) lender_->take_back_all();
}

void Workers::destroy_engines() {
#ifdef FASTCONV_CUDA
  if (device_ >= 0 && !engines_.empty()) {
    // On a thread of its own, so that the caller's current device is neither changed nor initialised.
    const auto destroy = [&](const cpu::Stop&) {
      cuda::select_device(device_);
      engines_.clear();
    };
    try {
      cpu::run_workers(1, destroy, [] {});
    } catch (const std::runtime_error&) {  // Freeing is still worth trying from here.
    }
  }
#endif
  engines_.clear();
}

// Buffers that were sized for another division of the memory would break the limit.
void Workers::adopt(const Budget& budget) {
  const bool fits = budget.sizes.chunk == budget_.sizes.chunk && budget.band == budget_.band &&
                    budget.threads == budget_.threads;
  if (!fits) release();
  budget_ = budget;
  engines_.resize(budget.threads);
}

Engine& Workers::engine_of(int thread) {
  std::unique_ptr<Engine>& engine = engines_[thread];
#ifdef FASTCONV_CUDA
  if (device_ >= 0) cuda::select_device(device_);
  if (device_ >= 0 && !engine) engine = cuda_engine(budget_.sizes, lender_.get());
#else
  require(device_ < 0, "this build has no CUDA back end");
#endif
  if (!engine) engine = cpu_engine(level_, budget_.sizes, lender_.get());
  return *engine;
}

void Workers::make_tiles(const Job& job, const PartSink& sink, const Progress& progress) {
  const std::vector<Siblings> siblings = siblings_in(job);
  Budget budget = budget_for(job, limits_, false, !siblings.empty());
  Route route = route_of(job, siblings, limits_.engine, budget.sizes);
  if (!route.banded.empty()) {
    budget = budget_for(job, limits_, true, !siblings.empty());
    route = route_of(job, siblings, limits_.engine, budget.sizes);
  }
  if (budget.is_remote) {
    for (Span& span : route.straight) Fetcher::fit_to_window(job, budget, span);
    for (Span& span : route.banded) Fetcher::fit_to_window(job, budget, span);
  }
  adopt(budget);
  try {
    Run(*this, job, sink, progress).make(route);
  } catch (...) {
    release();  // The engines may have work in flight.
    throw;
  }
}

std::vector<uint32_t> Workers::write(const Job& job, bool checksums, bool write_back,
                                     const Progress& progress) {
  for (const Tensor& tensor : job.tensors()) require(!tensor.targets.empty(), "a tensor has no target");
  std::map<int, cpu::OutputFile::Shared> shared;
  for (size_t buffer = 0; buffer < job.buffers().size(); ++buffer) {
    if (job.buffers()[buffer].kind == Buffer::file) shared.try_emplace(int(buffer));
  }
  std::vector<std::atomic<uint32_t>> crcs(job.tensors().size());
  const bool accelerated = level_ != "portable";
  const auto sink = [&](size_t index, size_t result, const Part& part, const char* data, OutputFiles& files) {
    const Tensor& tensor = job.tensors()[index];
    const Target& target = tensor.targets[result];
    const Buffer& buffer = job.buffers()[target.buffer];
    const int64_t start = target.offset + part.offset;
    if (buffer.kind == Buffer::foreign) return buffer.write(start, data, part.size);
    const auto file = files.get(target.buffer, [&] {
      return std::make_shared<cpu::OutputFile>(buffer.path, buffer.size, shared.at(target.buffer));
    });
    for (int64_t at = 0; at < part.size; at += kWriteBytes) {
      const int64_t block = std::min(kWriteBytes, part.size - at);
      if (checksums && !tensor.quantization) {
        const int64_t following = tensor.count * width_of(tensor.element) - part.offset - at - block;
        crcs[index] ^= cpu::crc32_contribution(cpu::crc32(data + at, block, accelerated), following);
      }
      file->write(start + at, block, data + at);
    }
    if (write_back) file->start_write_back(start, part.size);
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
  const auto sink = [&](size_t index, size_t, const Part& part, const char* data, OutputFiles&) {
    const std::lock_guard lock(mutex);
    summaries[index].add(data, part.size / 4);
  };
  make_tiles(job, sink, progress);
  return summaries;
}

}  // namespace fastconv
