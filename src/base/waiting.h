#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <string_view>

#include "sparsesync/runtime.h"

namespace sparsesync {

// How often a wait looks at its deadline.
inline constexpr std::chrono::milliseconds kDeadlineInterval{20};

// Waits until `ready`, or throws TimeoutError. The lock is dropped around the deadline's callback.
template <typename Ready>
void wait_until(std::condition_variable& changed, std::unique_lock<std::mutex>& lock, Ready ready,
                const Deadline& deadline, std::string_view doing) {
  if (ready()) return;
  const Deadline bounded = deadline.for_waiting();
  while (!changed.wait_for(lock, kDeadlineInterval, ready)) {
    lock.unlock();
    bounded.check(doing);
    lock.lock();
  }
}

// The same, but it also returns once `longest` has passed.
template <typename Ready>
void wait_at_most(Seconds longest, std::condition_variable& changed,
                  std::unique_lock<std::mutex>& lock, Ready ready, const Deadline& deadline,
                  std::string_view doing) {
  constexpr Seconds kCheckInterval{0.1};
  const Seconds end = deadline.runtime().now() + longest;
  for (Seconds left = longest; left > Seconds(0) && !ready();
       left = end - deadline.runtime().now()) {
    changed.wait_for(lock, std::min(left, kCheckInterval));
    lock.unlock();
    deadline.check(doing);
    lock.lock();
  }
}

// A mutex for long calls: waiting for it honours a deadline.
class CallMutex {
  friend class CallLock;

  std::mutex mutex_;
  std::condition_variable freed_;
  bool is_taken_ = false;
  std::uint64_t locks_ = 0;
};

class [[nodiscard]] CallLock {
 public:
  CallLock(CallMutex& mutex, const Deadline& deadline) : owner_(mutex) {
    std::unique_lock lock(owner_.mutex_);
    wait_until(
        owner_.freed_, lock, [&] { return !owner_.is_taken_; }, deadline,
        "waiting for another thread's call to end");
    owner_.is_taken_ = true;
    number_ = ++owner_.locks_;
  }
  ~CallLock() {
    const std::lock_guard lock(owner_.mutex_);
    owner_.is_taken_ = false;
    owner_.freed_.notify_one();
  }
  CallLock(const CallLock&) = delete;
  CallLock& operator=(const CallLock&) = delete;

  // One more than that of the mutex's lock before, so a holder can tell if others came between.
  [[nodiscard]] std::uint64_t number() const { return number_; }

 private:
  CallMutex& owner_;
  std::uint64_t number_ = 0;
};

}  // namespace sparsesync
