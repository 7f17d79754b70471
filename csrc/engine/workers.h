// Runs jobs on threads. Engines are kept from one job to the next, because pinned buffers are slow to make.
#pragma once

#include <mutex>

#include "engine/assemble.h"
#include "engine/budget.h"
#include "host/output_file.h"
#include "host/threads.h"

namespace fastconv {

// Called on the thread that started the job, with the bytes done so far. It may throw to cancel.
using Progress = std::function<void(int64_t)>;

// One job at a time.
class Workers {
 public:
  // `device` is a CUDA device, or -1 for the CPU. `max_memory` is for the buffers of all threads together.
  // `lender` may be null.
  Workers(std::string level, int device, int threads, int64_t max_memory, std::unique_ptr<Lender> lender);
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers() { destroy_engines(); }

  // Frees the engines' buffers.
  void release();

  // Puts every tensor into its targets; files must exist at their full size. With `checksums`, returns the
  // CRC32 of each tensor that goes to a file. With `write_back`, written bytes start for the disk at once.
  std::vector<uint32_t> write(const Job& job, bool checksums, bool write_back, const Progress& progress);

  // Sums up each tensor's scales, which must be fp32 and its only result.
  std::vector<ScaleSummary> summarize(const Job& job, const Progress& progress);

  // Compares tensors 0 and 1, 2 and 3, and so on: bit for bit, after widening if their elements differ.
  // Returns the index of each pair's first difference, or -1. Always runs on the CPU.
  std::vector<int64_t> compare(const Job& job, const Progress& progress) const;

 private:
  using OutputFiles = cpu::OpenFiles<cpu::OutputFile>;

  // Receives the bytes of a part for a target outside the engine's memory. `result` says which target.
  using PartSink = std::function<void(size_t tensor, size_t result, const Part& part, const char* data,
                                      OutputFiles& files)>;

  class Run;

  void make_tiles(const Job& job, const PartSink& sink, const Progress& progress);
  void adopt(const Budget& budget);
  Engine& engine_of(int thread);
  void destroy_engines();

  std::string level_;
  int device_;
  Limits limits_;
  std::unique_ptr<Lender> lender_;
  Budget budget_{};                               // What the engines were made for.
  std::vector<std::unique_ptr<Engine>> engines_;  // By thread. Null until it is needed.
};

}  // namespace fastconv
