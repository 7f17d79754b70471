// One thread's access to the stored sources of a job.
//
// A slow source is not asked for each small range as it is needed. What the next tiles will need is fetched
// beforehand, in a few large requests, into a window. Whatever is not in the window is still read on demand.
// With a second window, another thread fills one while the tiles of the other are made. A request that is far
// away is worth more than a window holds, so one may fill several windows in turn.
#pragma once

#include <future>

#include "engine/budget.h"
#include "engine/job.h"
#include "host/descriptor.h"
#include "host/memory.h"

namespace fastconv {

// Bytes [begin, end) of a buffer.
struct Stretch {
  int buffer;
  int64_t begin, end;
  std::optional<int64_t> request_end = std::nullopt;  // As in `Range`.
  char* place = nullptr;                              // Where it is fetched to, if not into the window.
};

class Inputs {
 public:
  Inputs(const std::vector<Buffer>& buffers, const Budget& budget, size_t most_open)
      : buffers_(buffers), budget_(budget), readers_(most_open) {}

  int64_t window_bytes() const { return budget_.window; }
  // What to want of one window. A long turn fills many, and each needs room for the gaps that it reads
  // through.
  int64_t load_bytes() const { return budget_.long_turn > budget_.turn ? budget_.turn : budget_.window; }
  bool has_second_window() const { return budget_.windows > 1; }

  // Passes on the hint that these will soon be read.
  void expect(std::vector<Stretch> stretches);

  // As many of these as a window holds, joined and sorted.
  std::vector<Stretch> fitted(std::vector<Stretch> stretches) const;

  // Lets the fitted stretches of one window share their requests with those of the next that continue them.
  void link(std::vector<Stretch>& first, std::vector<Stretch>& next) const;

  // Starts to fill a window with fitted stretches. Unless there is a second, the last one is lost.
  void request(const std::vector<Stretch>& stretches);

  // Waits for that window, and takes it in place of the last.
  void receive();

  // The address of a stretch that is in host memory as a whole, or null.
  const char* find(const Stretch& stretch) const;

  void read(int buffer, std::vector<Range> ranges);

 private:
  struct Held {
    Stretch stretch;
    const char* data;
  };

  struct Batch {
    int buffer;
    std::shared_ptr<Reader> reader;
    std::vector<Range> ranges;
  };

  // Aligns and sorts the stretches, and joins those that overlap. Gaps are read through for `spare` bytes.
  std::vector<Stretch> joined(std::vector<Stretch> stretches, int64_t spare) const;

  static void read_side_by_side(const std::vector<Batch>& batches);
  std::shared_ptr<Reader> reader(int buffer);
  const Pace& pace(int buffer) const { return buffers_[buffer].source->pace; }

  const std::vector<Buffer>& buffers_;
  const Budget budget_;
  cpu::Scratch windows_[2];
  int requests_ = 0;
  std::vector<Held> held_, requested_;  // Sorted.
  cpu::OpenFiles<Reader> readers_;
  std::future<void> reading_;  // Last, so that it is waited for before its window is freed.
};

}  // namespace fastconv
