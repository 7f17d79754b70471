// A local file as a source.
//
// It is read with pread, and never through a mapping: a file that shrinks is then an error instead of
// SIGBUS, and no mapped pages pile up.
#pragma once

#include <string>

#include "host/source.h"

namespace fastconv::cpu {

// The file whose header was read. Its path may since have come to name another.
struct FileIdentity {
  std::string path;
  int64_t size;
  uint64_t device, inode;
};

// How to read a large file that is not in the page cache.
enum class WhenCold {
  as_needed,
  direct,      // Ahead, and past the cache.
  into_cache,  // Ahead, and in whole huge pages, since other processes will want the rest of them.
};

std::shared_ptr<const Source> source_file(FileIdentity identity, WhenCold when_cold);

}  // namespace fastconv::cpu
