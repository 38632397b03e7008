#pragma once

#include "base/thread_pool.h"
#include "sparsesync/runtime.h"

namespace sparsesync {

// The threads and the clock of one call.
struct Work {
  Work(int threads, Deadline call_deadline) : pool(threads), deadline(std::move(call_deadline)) {}

  ThreadPool pool;
  Deadline deadline;
};

}  // namespace sparsesync
