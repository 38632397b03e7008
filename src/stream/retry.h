#pragma once

#include <functional>
#include <string>

#include "base/back_off.h"
#include "sparsesync/error.h"

namespace sparsesync {

// The store has not answered for so long that trying again would only repeat the wait.
class SilentStore : public StoreError {
 public:
  using StoreError::StoreError;
};

// An object may be late, half copied or collected under the reader, and a request may fail.
inline bool is_transient(const Error& error) {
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
      const bool is_last =
          failures + 1 >= kTries || dynamic_cast<const SilentStore*>(&error) != nullptr;
      if (!is_transient(error) || (is_last && deadline.runtime().now() >= until)) throw;
      if (last_failure != error.what()) deadline.report_retry(error.what());
      last_failure = error.what();
    }
  }
}

template <typename Read>
auto with_retries(const Deadline& deadline, Read read) {
  return with_retries(deadline, deadline.runtime().now(), read);
}

// Repeats `step` through any failure that may pass, and tells `warn` of each new one. It ends by
// throwing: another kind of failure, or whatever the deadline throws.
[[noreturn]] inline void retry_forever(const std::function<void()>& step,
                                       const std::function<void(std::string_view)>& warn,
                                       const Deadline& deadline) {
  for (FailureStreak failures(Seconds(5));;) {
    deadline.check("following");
    try {
      step();
      failures.end();
    } catch (const Error& error) {
      if (!is_transient(error) && dynamic_cast<const TimeoutError*>(&error) == nullptr) throw;
      deadline.check("following");
      if (failures.is_news(error)) warn(error.what());
      failures.pause(deadline);
    }
  }
}

}  // namespace sparsesync
