#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <string_view>

#include "sparsesync/runtime.h"

namespace sparsesync {

// Waits until `ready`, or throws TimeoutError. The lock is dropped around the deadline's callback.
template <typename Ready>
void wait_until(std::condition_variable& changed, std::unique_lock<std::mutex>& lock, Ready ready,
                const Deadline& deadline, std::string_view doing) {
  if (ready()) return;
  const Deadline bounded = deadline.for_waiting();
  while (!changed.wait_for(lock, std::chrono::milliseconds(20), ready)) {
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
class Turnstile {
 public:
  class [[nodiscard]] Turn {
   public:
    Turn(Turnstile& turnstile, const Deadline& deadline) : turnstile_(turnstile) {
      std::unique_lock lock(turnstile.mutex_);
      wait_until(
          turnstile.freed_, lock, [&] { return !turnstile.taken_; }, deadline,
          "waiting for another thread's call to end");
      turnstile.taken_ = true;
      number_ = ++turnstile.turns_;
    }
    ~Turn() {
      const std::lock_guard lock(turnstile_.mutex_);
      turnstile_.taken_ = false;
      turnstile_.freed_.notify_one();
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

    // One more than that of the turn before.
    [[nodiscard]] std::uint64_t number() const { return number_; }

   private:
    Turnstile& turnstile_;
    std::uint64_t number_ = 0;
  };

 private:
  std::mutex mutex_;
  std::condition_variable freed_;
  bool taken_ = false;
  std::uint64_t turns_ = 0;
};

}  // namespace sparsesync
