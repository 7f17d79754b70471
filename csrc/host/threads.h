// Worker threads that live for one call. Nothing outlives it, so forking and embedding are safe.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>

namespace fastconv::cpu {

// Set once a worker or the supervisor has failed. Workers check it between tiles.
using Stop = std::atomic<bool>;

// Runs `work` on `count` threads and rethrows the first failure once all have ended.
// With a `supervise` function the calling thread runs it every few hundredths of a second, and it may
// throw to cancel the work. Without one, the calling thread is one of the workers.
void run_workers(int count, const std::function<void(const Stop&)>& work,
                 const std::function<void()>& supervise = nullptr);

// Where the workers of one call wait for each other.
class Meeting {
 public:
  explicit Meeting(int count) : count_(count) {}

  // The last to come runs `decide`, and all return its answer. False if the work is stopped meanwhile.
  bool attend(const Stop& stop, const std::function<bool()>& decide);

 private:
  std::mutex mutex_;
  std::condition_variable decided_;
  int count_, present_ = 0;
  int64_t round_ = 0;
  bool answer_ = false;
};

}  // namespace fastconv::cpu
