// Reading stored sources. matrix.cpp has the computed ones.
#include "engine/fetch.h"

#include <algorithm>

#include "core/errors.h"

namespace fastconv {
namespace {

// Reading through a gap of this size costs about as much as one more system call.
constexpr int64_t kGapBytes = 2048;

// And a disk passes over a gap of this size in the time that it takes to start another request.
constexpr int64_t kDiskGapBytes = 64 << 10;

// The source of a copy as equal runs of bytes, each fetched by one read.
struct Runs {
  int64_t bytes, pitch, count;
  int rank;
  int axes[kMaxAxes];  // The copy's axes that step from run to run, smallest stride first.
};

Runs runs_of(const Copy& copy) {
  int order[kMaxAxes];
  for (int a = 0; a < copy.rank; ++a) {
    int place = a;
    for (; place > 0 && copy.axes[order[place - 1]].src > copy.axes[a].src; --place)
      order[place] = order[place - 1];
    order[place] = a;
  }
  Runs runs{width_of(copy.from), 0, 1, 0, {}};
  for (int i = 0; i < copy.rank; ++i) {
    const Axis& axis = copy.axes[order[i]];
    if (runs.rank == 0 && axis.src < runs.bytes + kGapBytes) {
      runs.bytes += (axis.count - 1) * axis.src;
    } else {
      runs.axes[runs.rank++] = order[i];
      runs.count *= axis.count;
    }
  }
  runs.pitch = (runs.bytes + 15) / 16 * 16;
  return runs;
}

// Reads each run to `dst` plus its steps times the strides of `layout`.
void read_runs(const Copy& copy, const Runs& runs, const Copy& layout, int64_t Axis::* stride, int buffer,
               char* dst, cpu::Files& files) {
  for (int64_t run = 0; run < runs.count; ++run) {
    int64_t from = copy.src, to = 0, rest = run;
    for (int i = 0; i < runs.rank; ++i) {
      const int a = runs.axes[i];
      from += rest % copy.axes[a].count * copy.axes[a].src;
      to += rest % copy.axes[a].count * (layout.axes[a].*stride);
      rest /= copy.axes[a].count;
    }
    files.read(buffer, from, runs.bytes, dst + to);
  }
}

// Chunks are as large as allowed, and whole multiples of a kernel's block.
void split_source(const Copy& copy, int64_t bytes, int64_t limit, const CopySink& emit) {
  int widest = 0;
  for (int a = 1; a < copy.rank; ++a) {
    if (copy.axes[a].src > copy.axes[widest].src) widest = a;
  }
  const int64_t count = copy.axes[widest].count;
  int64_t steps = std::clamp<int64_t>(limit / ((bytes + count - 1) / count), 1, count - 1);
  if (steps > 32) steps -= steps % 32;
  for (int64_t start = 0; start < count; start += steps)
    emit(sliced(copy, widest, start, std::min(steps, count - start)));
}

}  // namespace

void Fetcher::fill(const Tensor& tensor, int64_t begin, int64_t end, int64_t address, bool bypass_cache) {
  const int width = width_of(tensor.element);
  for (const Read& read : tensor.reads) {
    clip(read.copy, begin * width, end * width, [&](Copy part) {
      part.dst += address - begin * width;
      fetch(read.buffer, part, 1, bypass_cache);
    });
  }
}

void Fetcher::announce(const Tensor& tensor, int64_t begin, int64_t end) {
  const int width = width_of(tensor.element);
  announce(tensor.reads, begin * width, end * width);
}

void Fetcher::announce(const std::vector<Read>& reads, int64_t begin, int64_t end) {
  for (const Read& read : reads) {
    clip(read.copy, begin, end, [&](const Copy& copy) {
      if (job_.buffers()[read.buffer].kind == Buffer::computed) {
        // Nearly all of a computed matrix's bytes come from the same rows of its first input.
        const Matrix* matrix = &job_.matrix(read.buffer);
        const Box box = box_of(copy, copy.src, &Axis::src, width_of(matrix->element));
        while (matrix->kind != Matrix::gathered) matrix = &job_.matrix(matrix->inputs[0]);
        return announce(matrix->reads, box.row * kMatrixPitch, (box.row + box.rows) * kMatrixPitch);
      }
      const Runs runs = runs_of(copy);
      int64_t span = runs.bytes;
      for (int i = 0; i < runs.rank; ++i)
        span += (copy.axes[runs.axes[i]].count - 1) * copy.axes[runs.axes[i]].src;
      if (span / runs.count < runs.bytes + kDiskGapBytes) files_.expect(read.buffer, copy.src, span);
    });
  }
}

void Fetcher::fetch(int buffer, Copy copy, size_t depth, bool bypass_cache) {
  const Buffer& source = job_.buffers()[buffer];
  if (source.kind == Buffer::computed) return fetch_computed(buffer, copy, depth, bypass_cache);
  if (source.kind == engine_.memory()) {
    copy.src += source.address;
    return engine_.run(copy, bypass_cache);
  }
  require(source.kind != Buffer::device, "the CPU cannot read GPU memory");
  const Runs runs = runs_of(copy);
  if (engine_.memory() == Buffer::host && copy.from == copy.to && has_dense_rows(copy) &&
      runs.rank == copy.rank - 1) {
    return read_runs(copy, runs, copy, &Axis::dst, buffer, reinterpret_cast<char*>(copy.dst), files_);
  }
  const int64_t bytes = runs.pitch * runs.count, limit = engine_.sizes().chunk;
  if (bytes > limit)
    return split_source(copy, bytes, limit,
                        [&](const Copy& part) { fetch(buffer, part, depth, bypass_cache); });
  const Staged staged = engine_.stage(bytes);
  Copy packed = copy;
  packed.src = staged.address;
  int64_t stride = runs.pitch;
  for (int i = 0; i < runs.rank; ++i) {
    packed.axes[runs.axes[i]].src = stride;
    stride *= copy.axes[runs.axes[i]].count;
  }
  read_runs(copy, runs, packed, &Axis::src, buffer, staged.host, files_);
  engine_.run(simplified(packed), bypass_cache);
}

}  // namespace fastconv
