// Sharing the tiles of one pass out among threads.
#pragma once

#include <mutex>

#include "engine/spans.h"

namespace fastconv {

// Hands out the tiles of some spans, made on demand. Safe to use from several threads.
//
// Writes to one file queue behind each other, so threads are sent to different files where possible. Among
// those, the least advanced goes first: ranks then read the same source tensor at about the same time.
// Spans that go to no file are cut into a lane for each thread. Threads that took turns within one tensor
// would fault in the same huge pages, and hide from the system's read-ahead that they read in order.
// But a remote source has no read-ahead, and each jump costs a request. What goes from there into memory
// shares one lane, in the source's order.
class TileQueue {
 public:
  // What a thread is to do next.
  struct Turn {
    std::vector<Tile> tiles;  // Neighbours, to be made now.
    std::vector<Tile>
        coming;  // Will soon be handed out, so their sources can be read ahead. Each comes once.
    std::optional<size_t> lane;
  };

  // A turn has as many tiles as fit in `turn_bytes`, and at least one.
  TileQueue(const Job& job, const std::vector<Span>& spans, int threads, int64_t turn_bytes);

  // Ends a thread's turn and starts its next. False if nothing is left.
  bool next(Turn& turn);

 private:
  struct Cursor {
    size_t span = 0;
    int64_t offset = 0;  // Elements within that span.
    int64_t done = 0;    // Elements within the lane.
  };

  struct Lane {
    std::vector<const Span*> spans;
    Cursor handed_out, announced;
    int64_t total = 0;
    int threads = 0;
  };

  Tile advance(const Lane& lane, Cursor& cursor) const;
  void hand_out(Lane& lane, std::vector<Tile>& tiles) const;
  void look_ahead(Lane& lane, std::vector<Tile>& coming) const;

  const Job& job_;
  int64_t turn_bytes_;
  std::mutex mutex_;
  std::vector<Lane> lanes_;
  std::vector<size_t> active_;  // Unfinished lanes, the first to start last.
};

}  // namespace fastconv
