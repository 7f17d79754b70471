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

constexpr std::chrono::milliseconds kPatience{50};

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
    while (!ended.wait_for(lock, kPatience, [&] { return finished == threads.size(); })) {
      lock.unlock();
      supervise();
      lock.lock();
    }
  });
  for (std::thread& thread : threads) thread.join();
  if (failure) std::rethrow_exception(failure);
}

bool Meeting::attend(const Stop& stop, const std::function<bool()>& decide) {
  std::unique_lock lock(mutex_);
  const int64_t round = round_;
  if (!stop && ++present_ == count_) {
    answer_ = decide();
    present_ = 0;
    ++round_;
    decided_.notify_all();
  }
  while (round_ == round && !stop)
    decided_.wait_for(lock, kPatience);  // A worker that has failed never comes.
  return answer_ && !stop;
}

}  // namespace fastconv::cpu
