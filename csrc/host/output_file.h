// One thread's access to a file that is being filled. The file already has its full size.
#pragma once

#include <mutex>
#include <optional>

#include "host/descriptor.h"
#include "host/huge_pages.h"

namespace fastconv::cpu {

class OutputFile {
 public:
  // What all threads that write to one file share.
  struct Shared {
    std::mutex writing;  // Guards nothing: it only tells other threads that a write call would have to wait.
    std::once_flag opened;
    std::optional<HugePages> on_tmpfs;
  };

  OutputFile(const std::string& path, int64_t size, Shared& shared);

  void write(int64_t offset, int64_t size, const char* src);

  // Asks the system to start writing a range to the disk, so that the final flush has little to wait for.
  void start_write_back(int64_t offset, int64_t size);

  // A network file system may report a failed write only now.
  void close();

 private:
  std::string path_;
  Descriptor descriptor_;
  Shared& shared_;
};

}  // namespace fastconv::cpu
