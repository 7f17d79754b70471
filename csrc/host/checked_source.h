// Checks a file's records against their CRC32s, from the bytes that jobs read anyway.
#pragma once

#include <map>
#include <mutex>
#include <tuple>

#include "host/source.h"

namespace fastconv {

// What has been read of one file's records, by any job and thread, in any order and however often.
class Checksums {
 public:
  using Stated = std::tuple<int64_t, int64_t, uint32_t>;  // A record's offset, size and CRC32.
  using Gap = std::pair<int64_t, int64_t>;                // An offset and a size.

  // The records must not overlap.
  Checksums(const std::vector<Stated>& records, bool accelerated);

  void add(int64_t offset, int64_t size, const char* data);

  // What is missing of the records that lack at most a sixteenth, such as a vocabulary's padding.
  std::vector<Gap> small_gaps();

  // The offsets of the records that were read whole, and have another CRC32 than they state.
  std::vector<int64_t> failures();

 private:
  struct Record {
    int64_t offset, size;
    uint32_t stated, found = 0;
    int64_t summed = 0;                  // Bytes that `found` accounts for.
    std::map<int64_t, int64_t> claimed;  // From the start of each stretch that was read to its end.
    bool is_abandoned = false;
  };

  // The parts of [begin, end) that nobody has read before.
  std::vector<Gap> claim(Record& record, int64_t begin, int64_t end);

  std::map<int64_t, Record> records_;  // By their ends.
  const bool accelerated_;
  std::mutex mutex_;
};

// The same source, which shows `checksums` all that is read from it.
std::shared_ptr<const Source> checked_source(std::shared_ptr<const Source> source,
                                             std::shared_ptr<Checksums> checksums);

}  // namespace fastconv
