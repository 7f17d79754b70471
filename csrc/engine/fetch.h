// Brings source elements to where an engine's kernels can address them, a chunk at a time.
#pragma once

#include <deque>

#include "engine/inputs.h"
#include "engine/spans.h"
#include "host/threads.h"

namespace fastconv {

// Uses the engine's scratch from depth 1 on.
class Fetcher {
 public:
  Fetcher(const Job& job, Engine& engine, Inputs& inputs) : job_(job), engine_(engine), inputs_(inputs) {}

  // A rank's columns are fetched with the rest of their rows. If that is more than a window holds, each tile
  // costs a request. So this makes a span's tiles smaller, where that helps.
  static void fit_to_window(const Job& job, const Budget& budget, Span& span);

  // Assembles a tile, as part of a dense tensor that would start at the address `origin`.
  void fill(const Tile& tile, int64_t origin, bool bypass_cache);

  // Puts one row of a matrix at an address.
  void fill_row(int matrix, int64_t row, int64_t address);

  // Has the system start reading what a later `fill` of these tiles will need.
  void announce(const std::vector<Tile>& tiles);

  // Calls `make` for each tile and its siblings in order, once what they need has been fetched. `next`
  // gives the tiles, some at a time, and none at the end.
  void with_prefetch(const cpu::Stop& stop, const std::function<std::vector<Tile>()>& next,
                     const std::function<void(const Tile&)>& make);

 private:
  using ReadSink = std::function<void(int buffer, const Copy&)>;

  // Some tiles, and what a window holds while they are made.
  struct Load {
    std::vector<Tile> tiles;
    std::vector<Stretch> stretches;
  };

  // Goes through `fill` without reading or running anything, and reports its copies out of stored sources.
  void rehearse(const Tile& tile, const ReadSink& note);

  // Adds what is to be fetched ahead for a tile, and returns the room that this takes.
  int64_t add_needs(const Tile& tile, std::vector<Stretch>& stretches);

  // Sends a load from far away straight to its target, if it is a part of one tensor and needs no change.
  void aim_at_target(Load& load) const;

  // Divides tiles among windows, in order.
  std::deque<Load> loads_for(std::vector<Tile> tiles);

  // `copy` has an offset into the buffer as its source and an address as its destination.
  void fetch(int buffer, Copy copy, size_t depth, bool bypass_cache);
  // `request_end` is as in `Range`, for a part of a copy that is fetched in one request.
  void fetch_stored(int buffer, Copy copy, bool bypass_cache, std::optional<int64_t> request_end = {});
  void fetch_computed(int buffer, Copy copy, size_t depth, bool bypass_cache);

  const Job& job_;
  Engine& engine_;
  Inputs& inputs_;
  const ReadSink* rehearsal_ = nullptr;
};

}  // namespace fastconv
