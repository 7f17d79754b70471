#include "engine/budget.h"

#include <sys/resource.h>

#include <algorithm>

namespace fastconv {
namespace {

// A budget is better spent on a few threads with decent tiles than on many with tiny ones.
constexpr int64_t kThreadBytes = 2 << 20;

// The window for the rows that siblings share, which take two chunks and parts of two more rows.
constexpr int kSharedChunks = 3;

// In bytes moved. Starting on a tensor costs about as much as 16 kB.
int64_t work_of(const Job& job, const Span& span) {
  return bytes_of(job, span, span.end - span.begin) + (16 << 10);
}

bool quantizes(const Tensor& tensor) { return tensor.quantization.has_value(); }

// The CPU engine holds at most 4 chunks to copy, and needs scratch as well to compute.
int chunks_on_cpu(const Job& job) {
  const auto is_computed = [](const Buffer& buffer) { return buffer.kind == Buffer::computed; };
  const bool computes = std::any_of(job.tensors().begin(), job.tensors().end(), quantizes) ||
                        std::any_of(job.buffers().begin(), job.buffers().end(), is_computed);
  return computes ? 8 : 4;
}

// For a tile on its way to a quantizer, to a strided target, or out of the GPU.
int chunks_for_results(const Job& job, const Tensor& tensor) {
  const auto is_strided = [](const Target& target) { return target.layout != nullptr; };
  const bool stays =
      !tensor.targets.empty() && job.buffers()[tensor.targets[0].buffer].kind == Buffer::device;
  int chunks = !stays + std::any_of(tensor.targets.begin(), tensor.targets.end(), is_strided);
  if (!tensor.quantization) return chunks;
  const bool has_large_granules = tensor.quantization->second || tensor.quantization->scheme.unit.rows > 1;
  return chunks + 1 + has_large_granules;
}

// One for each matrix in the longest chain of them, and one in which merges keep their factors.
int chunks_for_sources(const Job& job) {
  std::vector<int> depths;  // Of the scratch that a copy out of each buffer takes.
  bool merges = false;
  for (const Buffer& buffer : job.buffers()) {
    int depth = 0;
    if (const Matrix* matrix = buffer.matrix.get()) {
      for (const Read& read : matrix->reads) depth = std::max(depth, 1 + depths[read.buffer]);
      for (const int input : matrix->inputs)
        depth = std::max(depth, input == Matrix::kNone ? 0 : depths[input]);
      merges |= matrix->kind == Matrix::merged;
    }
    depths.push_back(depth);
  }
  return merges + (depths.empty() ? 0 : *std::max_element(depths.begin(), depths.end()));
}

// The CUDA engine pins at most 4 chunks. Those on the GPU are counted, since larger ones save driver calls.
int chunks_with_gpu(const Job& job) {
  int results = 0;
  for (const Tensor& tensor : job.tensors()) results = std::max(results, chunks_for_results(job, tensor));
  return std::max(4, 1 + chunks_for_sources(job) + results);
}

Pace slowest_pace(const Job& job) {
  Pace slowest{0};
  for (const Buffer& buffer : job.buffers()) {
    if (!buffer.source) continue;
    slowest.request = std::max(slowest.request, buffer.source->pace.request);
    slowest.in_flight = std::max(slowest.in_flight, buffer.source->pace.in_flight);
    slowest.longest = std::max(slowest.longest, buffer.source->pace.longest);
    slowest.overlaps |= buffer.source->pace.overlaps;
  }
  return slowest;
}

}  // namespace

Budget budget_for(const Job& job, const Limits& limits, bool with_band, bool with_siblings) {
  const Pace pace = slowest_pace(job);
  Budget budget{};
  budget.is_remote = pace.is_remote();
  if (with_band) budget.band = pace.is_slow() ? limits.memory / 2 : limits.memory / 4 * 3;
  const int64_t left = limits.memory - budget.band;
  // Threads that wait for a slow source take no core, so there may be more of them than the caller allows.
  budget.threads = int(std::clamp<int64_t>(left / kThreadBytes, 1, std::max(limits.threads, pace.in_flight)));
  const int64_t each = left / budget.threads;
  // The window is larger than a turn, since it also holds the gaps that are read through.
  budget.window = std::min(pace.request / 2 * 3, each / 4 * 3);
  budget.turn = budget.window / 3 * 2;
  budget.long_turn = std::max(budget.turn, pace.longest);
  budget.windows = pace.overlaps && 4 * budget.window <= each ? 2 : 1;
  const int64_t spare = each - budget.windows * budget.window;
  const int shared = with_siblings && !pace.is_slow() ? kSharedChunks : 0;
  const int held = limits.engine == Buffer::device ? chunks_with_gpu(job) : chunks_on_cpu(job);
  // A power of two, to which torch rounds pinned memory up anyway.
  const int64_t most = std::min(spare / (held + shared), limits.largest_chunk);
  budget.sizes.chunk = kSmallestChunk;
  while (2 * budget.sizes.chunk <= most) budget.sizes.chunk *= 2;
  budget.window += shared * budget.sizes.chunk;
  return budget;
}

int threads_for(const Job& job, const std::vector<Span>& spans, const Limits& limits, const Budget& budget) {
  int64_t bytes = 0;
  for (const Span& span : spans) {
    const bool only_launches =
        limits.engine == Buffer::device && needs_no_buffer(job, job.tensors()[span.tensor], limits.engine);
    if (!only_launches) bytes += work_of(job, span);
    if (bytes >= budget.threads * budget.sizes.chunk) return budget.threads;
  }
  return int(std::max<int64_t>(bytes / budget.sizes.chunk, 1));
}

int64_t turn_for(const Job& job, const std::vector<Span>& spans, int threads, const Budget& budget) {
  if (budget.long_turn == budget.turn) return budget.turn;
  int64_t bytes = 0;
  for (const Span& span : spans) bytes += bytes_of(job, span, span.end - span.begin);
  return std::clamp(bytes / threads, budget.turn, budget.long_turn);
}

bool is_one_tile(const Job& job, const std::vector<Span>& spans, const Budget& budget) {
  int64_t bytes = 0;
  return std::all_of(spans.begin(), spans.end(),
                     [&](const Span& span) { return (bytes += work_of(job, span)) <= budget.sizes.chunk; });
}

size_t most_open_files(int threads) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return size_t(std::min<rlim_t>(limit.rlim_cur / 2 / threads, 512));
}

}  // namespace fastconv
