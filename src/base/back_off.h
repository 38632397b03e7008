#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "sparsesync/runtime.h"

namespace sparsesync {

// Doubles from 50 ms up to `longest`, with jitter so that workers do not retry in step.
inline void back_off(int failures, Seconds longest, const Deadline& deadline) {
  const Seconds full = std::min(longest, Seconds(std::ldexp(0.05, std::min(failures, 20) - 1)));
  const double jitter = 0.5 + static_cast<double>(deadline.runtime().random() % 1024) / 2048;
  deadline.sleep(full * jitter, "waiting to try the store again");
}

// The failures in a row of a loop that never gives up.
class FailureStreak {
 public:
  explicit FailureStreak(Seconds longest_pause) : longest_pause_(longest_pause) {}

  void end() { *this = FailureStreak(longest_pause_); }
  // Whether a failure is worth a warning, which it is not if it repeats the one before.
  bool is_news(const std::exception& failure) {
    return std::exchange(last_message_, failure.what()) != failure.what();
  }
  // Counts a failure, and pauses for longer the more there have been.
  void pause(const Deadline& deadline) {
    failures_ = std::min(failures_ + 1, 64);
    back_off(failures_, longest_pause_, deadline);
  }

 private:
  Seconds longest_pause_;
  int failures_ = 0;
  std::string last_message_;
};

}  // namespace sparsesync
