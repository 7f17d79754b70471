// Cutting tensors into tiles and sharing them out.
#pragma once

#include <mutex>

#include "engine/engine.h"

namespace fastconv {

// Elements [begin, end) of a tensor.
struct Tile {
  size_t tensor;
  int64_t begin, end;
};

// Hands out the tiles of all tensors, made on demand. Safe to use from several threads.
//
// Writes to one file queue behind each other, so threads are sent to different files where possible. Among
// those, the least advanced goes first: ranks then read the same source tensor at about the same time.
// Tensors that go to no file are cut into a lane for each thread. Threads that took turns within one tensor
// would fault in the same huge pages, and hide from the system's read-ahead that they read in order.
class TileQueue {
 public:
  TileQueue(const Job& job, int threads);

  // `previous` is the tile that this thread was given last, if any. `coming`, if given, is set to ranges that
  // will soon be handed out, each of them once, so that their sources can be read ahead.
  std::optional<Tile> next(const Sizes& sizes, const std::optional<Tile>& previous,
                           std::vector<Tile>* coming = nullptr);

 private:
  struct Lane {
    std::vector<size_t> tensors;
    size_t tensor = 0;
    int64_t element = 0, done = 0, total = 0;
    int threads = 0;
    size_t announced_tensor = 0;
    int64_t announced_element = 0, announced = 0;
  };

  void look_ahead(Lane& lane, std::vector<Tile>& coming) const;

  const Job& job_;
  std::mutex mutex_;
  std::vector<Lane> lanes_;
  std::vector<size_t> lane_of_;  // By tensor.
  std::vector<size_t> active_;   // Unfinished lanes, the first to start last.
};

}  // namespace fastconv
