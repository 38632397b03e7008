#pragma once

#include <functional>
#include <string_view>

#include "sparsesync/error.h"
#include "stream/retry.h"

namespace sparsesync {

// Repeats `step` through any failure that may pass, and tells `warn` of each new one. It ends by
// throwing: another kind of failure, or whatever the deadline throws.
[[noreturn]] inline void follow(const std::function<void()>& step,
                                const std::function<void(std::string_view)>& warn,
                                const Deadline& deadline) {
  constexpr Seconds kLongestPause{5};
  std::string last_warning;
  for (int failures = 0;;) {
    deadline.check("following");
    try {
      step();
      failures = 0;
      last_warning.clear();
    } catch (const Error& error) {
      if (!may_pass(error) && dynamic_cast<const TimeoutError*>(&error) == nullptr) throw;
      deadline.check("following");
      if (last_warning != error.what()) warn(last_warning = error.what());
      failures = std::min(failures + 1, 64);
      back_off(failures, kLongestPause, deadline);
    }
  }
}

}  // namespace sparsesync
