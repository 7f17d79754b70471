// One thread's access to a file that is being filled. The file already has its full size.
#pragma once

#include <mutex>

#include "host/descriptor.h"

namespace fastconv::cpu {

class OutputFile {
 public:
  explicit OutputFile(const std::string& path);

  // `busy` is shared by all threads that write to this file.
  void write(int64_t offset, int64_t size, const char* src, std::mutex& busy);

  // Asks the system to start writing a range to the disk, so that the final flush has little to wait for.
  void start_write_back(int64_t offset, int64_t size);

  // A network file system may report a failed write only now.
  void close();

 private:
  std::string path_;
  Descriptor descriptor_;
  bool on_tmpfs_;
};

}  // namespace fastconv::cpu
