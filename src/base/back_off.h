#pragma once

#include <algorithm>
#include <cmath>

#include "sparsesync/runtime.h"

namespace sparsesync {

// Doubles from 50 ms up to `longest`, with jitter so that workers do not retry in step.
inline void back_off(int failures, Seconds longest, const Deadline& deadline) {
  const Seconds full = std::min(longest, Seconds(std::ldexp(0.05, std::min(failures, 20) - 1)));
  const double jitter = 0.5 + static_cast<double>(deadline.runtime().random() % 1024) / 2048;
  deadline.sleep(full * jitter, "waiting to try the store again");
}

}  // namespace sparsesync
