#pragma once

#include <algorithm>
#include <cmath>

#include "sparsesync/error.h"
#include "sparsesync/runtime.h"

namespace sparsesync {

// Doubles from 50 ms up to `longest`, with jitter so that workers do not retry in step.
inline void back_off(int failures, Seconds longest, const Deadline& deadline) {
  const Seconds full = std::min(longest, Seconds(std::ldexp(0.05, std::min(failures, 20) - 1)));
  const double jitter = 0.5 + static_cast<double>(deadline.runtime().random() % 1024) / 2048;
  deadline.sleep(full * jitter, "waiting to try the store again");
}

// An object may be late, half copied or collected under the reader, and a request may fail.
inline bool may_pass(const Error& error) {
  return dynamic_cast<const StoreError*>(&error) != nullptr ||
         dynamic_cast<const NotFoundError*>(&error) != nullptr ||
         dynamic_cast<const CorruptError*>(&error) != nullptr;
}

// Calls read(is_retry) up to five times, and then for as long as the clock is before `until`. If
// the deadline comes first, the TimeoutError tells of the last failure.
template <typename Read>
auto with_retries(const Deadline& deadline, Seconds until, Read read) {
  constexpr int kTries = 5;
  std::string last_failure;
  for (int failures = 0;; ++failures) {
    try {
      if (failures > 0) back_off(failures, Seconds(1), deadline);
      return read(failures > 0);
    } catch (const TimeoutError& error) {
      if (failures == 0) throw;
      throw TimeoutError(std::string(error.what()) + " Before that: " + last_failure);
    } catch (const Error& error) {
      if (!may_pass(error) || (failures + 1 >= kTries && deadline.runtime().now() >= until)) throw;
      last_failure = error.what();
    }
  }
}

template <typename Read>
auto with_retries(const Deadline& deadline, Read read) {
  return with_retries(deadline, deadline.runtime().now(), read);
}

}  // namespace sparsesync
