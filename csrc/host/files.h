// One thread's access to a job's buffers.
//
// Sources are read with pread and never mapped: a file that shrinks is then an error instead of SIGBUS, and
// no mapped pages pile up. Only a few files are open at a time, however many the job has.
#pragma once

#include <mutex>

#include "engine/job.h"

namespace fastconv::cpu {

class Files {
 public:
  explicit Files(const std::vector<Buffer>& buffers) : buffers_(buffers) {}
  Files(const Files&) = delete;
  Files& operator=(const Files&) = delete;
  ~Files();

  void read(int buffer, int64_t offset, int64_t size, char* dst);

  // Starts reading a range into the page cache, unless it seems to be there. Only a hint.
  void expect(int buffer, int64_t offset, int64_t size);

  // `busy` is shared by all threads that write to this file.
  void write(int buffer, int64_t offset, int64_t size, const char* src, std::mutex& busy);

  // Asks the system to start writing a range to the disk, so that the final flush has little to wait for.
  void start_write_back(int buffer, int64_t offset, int64_t size);

 private:
  struct Open {
    int buffer, descriptor;
    bool in_memory;  // On tmpfs.
  };

  const Open& open(int buffer, bool writing);

  const std::vector<Buffer>& buffers_;
  std::vector<Open> open_;  // Most recently used last.
};

}  // namespace fastconv::cpu
