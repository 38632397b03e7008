#pragma once

#include "base/team.h"
#include "base/thread_pool.h"
#include "sparsesync/runtime.h"

namespace sparsesync {

// The threads, the clock and the ranks of one call.
struct Work {
  Work(int threads, Deadline call_deadline, std::shared_ptr<Group> group = nullptr)
      : pool(threads), deadline(std::move(call_deadline)), team(std::move(group)) {}

  // The whole of a collective call.
  void as_team(std::string_view call, const std::function<void()>& act) {
    team.meet(call, deadline);
    team.together(deadline, act);
  }

  ThreadPool pool;
  Deadline deadline;
  Team team;
};

}  // namespace sparsesync
