#pragma once

#include "base/thread_pool.h"
#include "sparsesync/runtime.h"

namespace sparsesync {

// The threads and the clock of one call into the library.
struct CallContext {
  CallContext(int threads, Deadline call_deadline)
      : pool(threads), deadline(std::move(call_deadline)) {}

  [[nodiscard]] int threads() const { return static_cast<int>(pool.size()); }

  ThreadPool pool;
  Deadline deadline;
};

}  // namespace sparsesync
