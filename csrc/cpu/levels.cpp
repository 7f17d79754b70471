// Chooses an instruction set and a kernel, and shares a copy out among threads.
#include <algorithm>

#include "core/errors.h"
#include "cpu/kernels.h"
#include "host/memory.h"
#include "host/threads.h"

namespace fastconv::cpu {

extern const Level avx512, avx2, portable;

namespace {

constexpr int64_t kTaskBytes = 1 << 20;
constexpr int64_t kStreamBytes = 8 << 20;  // Smaller results may well be read again from cache.

bool has([[maybe_unused]] Feature feature) {
#ifdef __x86_64__
  const bool with_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // Any such CPU has F16C.
  if (feature == Feature::avx2) return with_avx2;
  if (feature == Feature::avx512) {
    return with_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
#endif
  return true;
}

char* transpose_scratch() {
  thread_local Scratch scratch;
  return scratch.reserve(kTransposeScratchBytes);
}

}  // namespace

std::vector<const Level*> supported_levels() {
#ifdef __x86_64__
  const Level* built[] = {&avx512, &avx2, &portable};
#else
  const Level* built[] = {&portable};
#endif
  std::vector<const Level*> levels;
  for (const Level* level : built) {
    if (has(level->needs)) levels.push_back(level);
  }
  return levels;
}

const Level& level_named(const std::string& name) {
  for (const Level* level : supported_levels()) {
    if (name == level->name) return *level;
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + name);
}

int64_t tile_count(const Transpose& copy) {
  const int64_t columns = kTransposeColumnBytes / width_of(copy.from);
  return copy.batch.count * ((copy.rows.count + kTransposeRows - 1) / kTransposeRows) *
         ((copy.columns.count + columns - 1) / columns);
}

bool run(const Level& level, const Copy& copy, bool stream) {
  Transpose transpose;
  if (!as_transpose(copy, transpose)) return level.gather(copy, stream);
  return level.transpose(transpose, 0, tile_count(transpose), stream, transpose_scratch());
}

bool run_parallel(const Level& level, const std::vector<Copy>& copies, int threads) {
  int64_t total = 0;
  for (const Copy& copy : copies) total += element_count(copy) * width_of(copy.to);
  const bool stream = total >= kStreamBytes;
  const int64_t task_bytes = std::max(kTaskBytes, total / (32 * threads));

  std::vector<std::function<bool()>> tasks;
  for (const Copy& copy : copies) {
    const int64_t limit = task_bytes / width_of(copy.to);
    Transpose transpose;
    if (as_transpose(copy, transpose)) {
      const int64_t tiles = tile_count(transpose);
      const int64_t step = std::max<int64_t>(1, limit / (element_count(copy) / tiles));
      for (int64_t first = 0; first < tiles; first += step) {
        tasks.push_back([=, &level] {
          return level.transpose(transpose, first, std::min(tiles, first + step), stream,
                                 transpose_scratch());
        });
      }
    } else {
      split(copy, limit,
            [&](const Copy& piece) { tasks.push_back([=, &level] { return level.gather(piece, stream); }); });
    }
  }

  std::atomic<size_t> next{0};
  std::atomic<bool> overflow{false};
  run_workers(int(std::clamp<int64_t>(total / kTaskBytes, 1, threads)), [&](const Stop& stop) {
    for (size_t task; !stop && (task = next++) < tasks.size();) {
      if (tasks[task]()) overflow = true;
    }
  });
  return overflow;
}

uint32_t run_parallel(const Level& level, const Quantize& step, int threads) {
  const int64_t row_bytes = step.columns * width_of(step.element), unit_rows = step.scheme.unit.rows;
  const int64_t rows = std::max<int64_t>(1, kTaskBytes / (row_bytes * unit_rows)) * unit_rows;
  std::atomic<int64_t> next{0};
  std::atomic<uint32_t> faults{0};
  run_workers(int(std::clamp<int64_t>(step.rows / rows, 1, threads)), [&](const Stop& stop) {
    for (int64_t first; !stop && (first = next.fetch_add(rows)) < step.rows;) {
      faults |= level.quantize(rows_of(step, first, std::min(rows, step.rows - first)));
    }
  });
  return faults;
}

}  // namespace fastconv::cpu
