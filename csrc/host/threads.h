// Worker threads that live for one call. Nothing outlives it, so forking and embedding are safe.
#pragma once

#include <atomic>
#include <functional>

namespace fastconv::cpu {

// Set once a worker or the supervisor has failed. Workers check it between tiles.
using Stop = std::atomic<bool>;

// Runs `work` on `count` threads and rethrows the first failure once all have ended.
// With a `supervise` function the calling thread runs it every few hundredths of a second, and it may
// throw to cancel the work. Without one, the calling thread is one of the workers.
void run_workers(int count, const std::function<void(const Stop&)>& work,
                 const std::function<void()>& supervise = nullptr);

}  // namespace fastconv::cpu
