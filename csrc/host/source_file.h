// A local file as a source.
//
// It is read with pread and never mapped: a file that shrinks is then an error instead of SIGBUS, and no
// mapped pages pile up.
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

// With `may_bypass_cache`, a large file that is not in the page cache is read straight from the disk.
std::shared_ptr<const Source> source_file(FileIdentity identity, bool may_bypass_cache);

}  // namespace fastconv::cpu
