// The one interface under every stored source, be it a local file or an object far away.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

namespace fastconv {

// `size` bytes of a source from `offset`, and where they go.
struct Range {
  int64_t offset, size;
  char* dst;
  // If it is one of several ranges that follow each other in later reads, and share a request: where that
  // ends.
  std::optional<int64_t> request_end = std::nullopt;
};

// One thread's access to a source.
class Reader {
 public:
  virtual ~Reader() = default;

  // Fills every range, in any order, or throws.
  virtual void read(const std::vector<Range>& ranges) = 0;

  // A hint that these bytes will soon be read.
  virtual void expect(int64_t /*offset*/, int64_t /*size*/) {}
};

// How a source likes to be read.
struct Pace {
  int64_t gap;            // Unwanted bytes that cost as much to read as starting another range does.
  int64_t request = 0;    // If every request waits for a disk or a network, the size that makes up for that.
  int in_flight = 0;      // And how many threads should be waiting at once.
  int64_t alignment = 1;  // Of the ranges that it reads best, and of their memory.
  bool overlaps = false;  // Whether a thread's next request should be under way while it uses the last.
  int64_t longest = 0;    // If an answer can be taken a part at a time, the size of a request that is.

  bool is_slow() const { return request > 0; }
  bool is_remote() const { return longest > 0; }
};

class Source {
 public:
  explicit Source(Pace how) : pace(how) {}
  virtual ~Source() = default;

  virtual std::unique_ptr<Reader> open() const = 0;

  const Pace pace;
};

}  // namespace fastconv
