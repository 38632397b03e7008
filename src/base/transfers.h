#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "sparsesync/runtime.h"

namespace sparsesync {

// Runs requests in the order given, beside the caller's computing, on up to `lanes` threads. With
// no lanes, the caller runs them as it waits. None starts after a failure. One thread at a time may
// call.
class Transfers {
 public:
  using Task = std::function<void(const Deadline&)>;

  // The lanes keep the timeout of `deadline`.
  Transfers(int lanes, const Deadline& deadline);
  ~Transfers() { cancel(); }
  Transfers(const Transfers&) = delete;
  Transfers& operator=(const Transfers&) = delete;

  // Any thread may call this one, a task too.
  void add(Task task);
  // Allows one more lane, up to `most` in all. Any thread may call this one too.
  void widen(std::size_t most);
  [[nodiscard]] bool has_lanes() const { return !lanes_.empty(); }
  // Returns once the first `count` tasks are done, and otherwise throws the first failure.
  void wait(std::size_t count, const Deadline& deadline, std::string_view doing);
  [[nodiscard]] std::size_t done_in_a_row();
  // Stops the tasks that are under way, and waits for them. Returns how many ever started.
  std::size_t cancel();

 private:
  void add_lane_if_useful();
  void serve();
  void run_next(std::unique_lock<std::mutex>& lock, const Deadline& deadline);

  std::size_t most_lanes_;
  std::stop_source stop_;
  Deadline lane_deadline_;
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable has_progress_;
  std::deque<Task> waiting_;
  std::vector<bool> is_done_;  // For each task that has started.
  std::size_t done_in_a_row_ = 0;
  std::exception_ptr failure_;
  std::vector<std::jthread> lanes_;
};

}  // namespace sparsesync
