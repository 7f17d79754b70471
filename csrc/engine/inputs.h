// One thread's access to the stored sources of a job.
//
// A slow source is not asked for each small range as it is needed. What the next tiles will need is fetched
// beforehand, in a few large requests, into a window. Whatever is not in the window is still read on demand.
#pragma once

#include "engine/job.h"
#include "host/descriptor.h"
#include "host/memory.h"

namespace fastconv {

// Bytes [begin, end) of a buffer.
struct Stretch {
  int buffer;
  int64_t begin, end;
};

class Inputs {
 public:
  Inputs(const std::vector<Buffer>& buffers, int64_t window_bytes, size_t most_open)
      : buffers_(buffers), window_bytes_(window_bytes), readers_(most_open) {}

  int64_t window_bytes() const { return window_bytes_; }

  // Passes on the hint that these will soon be read.
  void expect(std::vector<Stretch> stretches);

  // Fills the window anew, with as many of these as fit.
  void prefetch(std::vector<Stretch> stretches);

  // The address of a stretch that is in host memory as a whole, or null.
  const char* find(const Stretch& stretch) const;

  void read(int buffer, std::vector<Range> ranges);

 private:
  struct Held {
    Stretch stretch;
    char* data;
  };

  // Aligns and sorts the stretches, and joins those that overlap. Gaps are read through for `spare` bytes.
  std::vector<Stretch> joined(std::vector<Stretch> stretches, int64_t spare) const;

  void read_held();
  std::shared_ptr<Reader> reader(int buffer);
  const Pace& pace(int buffer) const { return buffers_[buffer].source->pace; }

  const std::vector<Buffer>& buffers_;
  int64_t window_bytes_;
  cpu::Scratch window_;
  std::vector<Held> held_;  // Sorted.
  cpu::OpenFiles<Reader> readers_;
};

}  // namespace fastconv
