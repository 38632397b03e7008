#pragma once

#include "backend/change_log.h"
#include "sparsesync/tracker.h"

namespace sparsesync {

// What a publisher needs of a Tracker, and its users do not.
struct TrackerAccess {
  static ChangeLog& log_of(const Tracker& tracker);
};

}  // namespace sparsesync
