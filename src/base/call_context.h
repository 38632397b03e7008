#pragma once

#include "base/thread_pool.h"
#include "sparsesync/runtime.h"

namespace sparsesync {

// The threads and the clock of one call into the library.
struct CallContext {
  CallContext(int threads, Deadline call_deadline)
      : pool(threads), deadline(std::move(call_deadline)) {}

  [[nodiscard]] int threads() const { return static_cast<int>(pool.size()); }

  // Tells of the share of the current batch that is done.
  void report(std::string_view doing, double share_done) const {
    deadline.report(doing, batch.start + share_done * batch.size);
  }

  // The share of a stage that is being worked on, for a stage that goes in batches.
  struct {
    double start = 0;
    double size = 1;
  } batch;
  ThreadPool pool;
  Deadline deadline;
};

}  // namespace sparsesync
