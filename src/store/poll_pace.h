#pragma once

#include <algorithm>
#include <mutex>
#include <optional>

#include "sparsesync/runtime.h"

namespace sparsesync {

// How often to ask a store that cannot tell when an object appears. The pause grows with the time
// for which nothing has, so it adds at most a twentieth to a wait. Any thread may call.
class PollPace {
 public:
  explicit PollPace(Seconds shortest) : shortest_(shortest) {}

  Seconds next_pause(Seconds now) {
    const std::lock_guard lock(mutex_);
    if (!quiet_since_) quiet_since_ = now;
    return std::clamp((now - *quiet_since_) / 20, shortest_, Seconds(1));
  }
  void note_arrival() {
    const std::lock_guard lock(mutex_);
    quiet_since_.reset();
  }

 private:
  Seconds shortest_;
  std::mutex mutex_;
  std::optional<Seconds> quiet_since_;
};

}  // namespace sparsesync
