#include "host/threads.h"

#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "core/errors.h"

namespace fastconv::cpu {
namespace {

// The host program may have switched on flushing of subnormals, which would change results.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    fegetenv(&saved_);
    fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { fesetenv(&saved_); }

 private:
  fenv_t saved_;
};

}  // namespace

void run_workers(int count, const std::function<void(const Stop&)>& work,
                 const std::function<void()>& supervise) {
  const DefaultArithmetic arithmetic;  // New threads inherit it.
  Stop stop{false};
  std::mutex mutex;
  std::condition_variable ended;
  std::exception_ptr failure;
  size_t finished = 0;

  const auto guarded = [&](const auto& action) {
    try {
      action();
    } catch (...) {
      const std::lock_guard lock(mutex);
      if (!failure) failure = std::current_exception();
      stop = true;
    }
  };
  const auto worker = [&] {
    guarded([&] { work(stop); });
    const std::lock_guard lock(mutex);
    ++finished;
    ended.notify_one();
  };

  std::vector<std::thread> threads;
  guarded([&] {
    try {
      for (int i = supervise ? 0 : 1; i < count; ++i) threads.emplace_back(worker);
    } catch (const std::system_error& error) {
      throw NoThread(error.what());
    }
    if (!supervise) return work(stop);
    std::unique_lock lock(mutex);
    while (!ended.wait_for(lock, std::chrono::milliseconds(50), [&] { return finished == threads.size(); })) {
      lock.unlock();
      supervise();
      lock.lock();
    }
  });
  for (std::thread& thread : threads) thread.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace fastconv::cpu
