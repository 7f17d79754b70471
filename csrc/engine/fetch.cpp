// Reading stored sources. computed.cpp has the computed ones.
#include "engine/fetch.h"

#include <algorithm>
#include <utility>

#include "core/errors.h"
#include "engine/runs.h"

namespace fastconv {
namespace {

// Copying through a gap of this size in memory costs about as much as starting another run.
constexpr int64_t kMemoryGapBytes = 256;

// And a disk passes over a gap of this size in the time that it takes to start another request.
constexpr int64_t kDiskGapBytes = 64 << 10;

constexpr int64_t kAnyGap = int64_t(1) << 60;

// A strip of a source's columns that is this wide is read nearly as fast as whole rows.
constexpr int64_t kStripBytes = 16 << 10;

constexpr int64_t kRangesAtOnce = 1024;

// An engine that does nothing, in chunks of any size.
class Rehearsal final : public Engine {
 public:
  Rehearsal() : Engine({INT64_MAX}) {}
  Buffer::Kind memory() const override { return Buffer::host; }
  int64_t open(int64_t) override { return 0; }
  Staged stage(int64_t) override { return {}; }
  int64_t scratch(size_t, int64_t) override { return 0; }
  void run(const Step&, bool) override {}
  void close(TileSink) override {}
};

// `place` gives the address that each run is read to.
template <class Place>
void read_runs(Inputs& inputs, int buffer, const Runs& runs, std::optional<int64_t> request_end,
               Place place) {
  for (int64_t first = 0; first < runs.count(); first += kRangesAtOnce) {
    std::vector<Range> ranges(std::min(kRangesAtOnce, runs.count() - first));
    int64_t run = first;
    for (Range& range : ranges) {
      const Offsets start = runs.start(run);
      range = {start.src, runs.bytes(), place(run++, start), request_end};
    }
    inputs.read(buffer, std::move(ranges));
  }
}

void add_stretches(int buffer, const Runs& runs, std::vector<Stretch>& stretches) {
  for (int64_t run = 0; run < runs.count(); ++run) {
    const int64_t begin = runs.start(run).src;
    stretches.push_back({buffer, begin, begin + runs.bytes()});
  }
}

// Rows are cut apart, so that reads stay whole. But a transpose of very few rows writes partial cache lines.
int axis_to_cut(const Copy& copy, int64_t limit) {
  const int widest = widest_source_axis(copy);
  const bool few_rows = copy.rank == 2 && widest == 1 && copy.axes[1].count <= kFewestTransposedRows;
  const bool long_rows =
      limit / kFewestTransposedRows >= kStripBytes && copy.axes[0].src == width_of(copy.from);
  return few_rows && long_rows ? 0 : widest;
}

// Chunks are as large as allowed, and whole multiples of a kernel's block.
void split_source(const Copy& copy, int64_t bytes, int64_t limit, const CopySink& emit) {
  const int axis = axis_to_cut(copy, limit);
  const int64_t count = copy.axes[axis].count;
  int64_t steps = std::clamp<int64_t>(limit / ((bytes + count - 1) / count), 1, count - 1);
  if (steps > 32) steps -= steps % 32;
  for (int64_t start = 0; start < count; start += steps)
    emit(sliced(copy, axis, start, std::min(steps, count - start)));
}

}  // namespace

void Fetcher::fit_to_window(const Job& job, const Budget& budget, Span& span) {
  Rehearsal engine;
  Inputs inputs(job.buffers(), budget, 0);
  const auto bytes_for = [&](const Span& tiled) {
    std::vector<Stretch> needs;
    return Fetcher(job, engine, inputs).add_needs(tile_at(job, tiled, tiled.begin), needs);
  };
  Span trial = span;
  Sizes sizes = budget.sizes;
  for (int64_t bytes = bytes_for(trial); bytes > inputs.load_bytes();) {
    sizes.chunk /= 2;
    if (sizes.chunk < kSmallestChunk) return;
    trial.tile = std::min(trial.tile, tile_elements(job.tensors()[span.tensor], sizes));
    const int64_t before = std::exchange(bytes, bytes_for(trial));
    if (bytes >= before) return;  // Blocks and transposes need a number of whole rows.
  }
  span = trial;
}

void Fetcher::fill(const Tile& tile, int64_t origin, bool bypass_cache) {
  for_each_read(job_, tile, [&](int buffer, Copy copy) {
    copy.dst += origin;
    fetch(buffer, copy, 1, bypass_cache);
  });
}

void Fetcher::fill_row(int matrix, int64_t row, int64_t address) {
  const Matrix& source = job_.matrix(matrix);
  const int64_t width = width_of(source.element);
  fetch(matrix,
        {row * kMatrixPitch, address, source.element, source.element, 1, {{source.columns, width, width}}}, 1,
        false);
}

void Fetcher::rehearse(const Tile& tile, const ReadSink& note) {
  const bool is_made_from_band = tile.span->in_band && !tile.span->in_source_order;
  if (is_made_from_band) return;
  Rehearsal engine;
  Fetcher fetcher(job_, engine, inputs_);
  fetcher.rehearsal_ = &note;
  fetcher.fill(tile, 0, false);
}

void Fetcher::announce(const std::vector<Tile>& tiles) {
  std::vector<Stretch> stretches;
  for (const Tile& tile : tiles) {
    rehearse(tile, [&](int buffer, const Copy& copy) {
      if (job_.buffers()[buffer].source->pace.is_slow()) return;
      const Runs runs(copy, tile.span->siblings ? kAnyGap : kDiskGapBytes);
      if (runs.count() == 1 || runs.bytes() >= kDiskGapBytes) add_stretches(buffer, runs, stretches);
    });
  }
  inputs_.expect(std::move(stretches));
}

int64_t Fetcher::add_needs(const Tile& tile, std::vector<Stretch>& stretches) {
  const bool is_shared = tile.span->siblings != nullptr;
  int64_t most = 0;  // Siblings need nearly the same bytes.
  for_each_sibling(tile, [&](const Tile& own) {
    int64_t bytes = 0;
    rehearse(own, [&](int buffer, const Copy& copy) {
      const Pace& pace = job_.buffers()[buffer].source->pace;
      if (!pace.is_slow() && !is_shared) return;
      const Runs runs(copy, is_shared ? kAnyGap : pace.gap);
      add_stretches(buffer, runs, stretches);
      bytes += runs.count() * (runs.bytes() + 2 * (pace.alignment - 1));
    });
    most = std::max(most, bytes);
  });
  return most;
}

void Fetcher::aim_at_target(Load& load) const {
  if (load.stretches.size() != 1) return;
  const Tile all{load.tiles.front().span, load.tiles.front().begin, load.tiles.back().end};
  if (all.span != load.tiles.back().span || all.span->siblings || all.span->in_source_order) return;
  const Tensor& tensor = job_.tensors()[all.span->tensor];
  if (tensor.quantization || !is_written_in_place(job_, tensor, Buffer::host)) return;
  const int64_t origin = job_.buffers()[tensor.targets[0].buffer].address + tensor.targets[0].offset;
  Stretch& stretch = load.stretches[0];
  for_each_read(job_, all, [&](int buffer, const Copy& copy) {
    const bool is_stretch =
        buffer == stretch.buffer && copy.src == stretch.begin && copy.src + src_span(copy) == stretch.end;
    if (is_stretch && is_plain(copy) && job_.buffers()[buffer].source->pace.is_remote())
      stretch.place = reinterpret_cast<char*>(origin + copy.dst);
  });
}

std::deque<Fetcher::Load> Fetcher::loads_for(std::vector<Tile> tiles) {
  if (inputs_.window_bytes() == 0) return {{std::move(tiles), {}}};
  std::deque<Load> loads(1);
  int64_t used = 0;
  for (const Tile& tile : tiles) {
    std::vector<Stretch> needs;
    const int64_t bytes = add_needs(tile, needs);
    if (used + bytes > inputs_.load_bytes() && !loads.back().tiles.empty()) {
      loads.emplace_back();
      used = 0;
    }
    used += bytes;
    loads.back().tiles.push_back(tile);
    loads.back().stretches.insert(loads.back().stretches.end(), needs.begin(), needs.end());
  }
  for (Load& load : loads) {
    load.stretches = inputs_.fitted(std::move(load.stretches));
    aim_at_target(load);
  }
  // From the back, since a request's first window must know where it ends.
  for (size_t next = loads.size() - 1; next > 0; --next)
    inputs_.link(loads[next - 1].stretches, loads[next].stretches);
  return loads;
}

void Fetcher::with_prefetch(const cpu::Stop& stop, const std::function<std::vector<Tile>()>& next,
                            const std::function<void(const Tile&)>& make) {
  std::deque<Load> waiting;
  const auto request_more = [&] {
    if (stop) return std::vector<Tile>();
    if (waiting.empty()) waiting = loads_for(next());
    Load load = std::move(waiting.front());
    waiting.pop_front();
    inputs_.request(load.stretches);
    return std::move(load.tiles);
  };
  for (std::vector<Tile> requested = request_more(); !requested.empty();) {
    inputs_.receive();
    const std::vector<Tile> tiles = std::exchange(requested, {});
    if (inputs_.has_second_window()) requested = request_more();
    for (const Tile& tile : tiles) for_each_sibling(tile, make);
    if (!inputs_.has_second_window()) requested = request_more();
  }
}

void Fetcher::fetch(int buffer, Copy copy, size_t depth, bool bypass_cache) {
  const Buffer& source = job_.buffers()[buffer];
  if (source.kind == Buffer::computed) return fetch_computed(buffer, copy, depth, bypass_cache);
  if (rehearsal_) {
    if (source.kind == Buffer::stored) (*rehearsal_)(buffer, copy);
  } else if (source.kind == engine_.memory()) {
    copy.src += source.address;
    engine_.run(copy, bypass_cache);
  } else {
    require(source.kind == Buffer::stored || source.kind == Buffer::host,
            "a source cannot be read from here");
    fetch_stored(buffer, copy, bypass_cache);
  }
}

void Fetcher::fetch_stored(int buffer, Copy copy, bool bypass_cache, std::optional<int64_t> request_end) {
  const bool on_host = engine_.memory() == Buffer::host;
  const char* held = inputs_.find({buffer, copy.src, copy.src + src_span(copy)});
  if (held && on_host) {
    copy.src = reinterpret_cast<int64_t>(held);
    const bool is_there_already = copy.src == copy.dst && is_plain(copy);
    if (!is_there_already) engine_.run(copy, bypass_cache);
    return;
  }
  const Pace pace = held ? Pace{kMemoryGapBytes} : job_.buffers()[buffer].source->pace;
  const Runs runs(copy, pace.gap);
  if (on_host && runs.are_rows()) {
    return read_runs(inputs_, buffer, runs, request_end,
                     [](int64_t, Offsets start) { return reinterpret_cast<char*>(start.dst); });
  }
  if (runs.packed_bytes() > engine_.sizes().chunk) {
    // What was too large for a window can still be one request, if its parts follow each other.
    const bool is_in_order =
        runs.count() == 1 && axis_to_cut(copy, engine_.sizes().chunk) == widest_source_axis(copy);
    if (!is_in_order) request_end.reset();
    if (is_in_order && pace.is_remote() && !request_end) request_end = copy.src + runs.bytes();
    return split_source(copy, runs.packed_bytes(), engine_.sizes().chunk,
                        [&](const Copy& part) { fetch_stored(buffer, part, bypass_cache, request_end); });
  }
  const Staged staged = engine_.stage(runs.packed_bytes());
  read_runs(inputs_, buffer, runs, request_end,
            [&](int64_t run, Offsets) { return staged.host + run * runs.pitch(); });
  engine_.run(runs.packed(staged.address), bypass_cache);
}

}  // namespace fastconv
