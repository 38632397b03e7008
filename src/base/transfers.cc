#include "base/transfers.h"

#include <algorithm>

#include "base/threads.h"
#include "base/waiting.h"

namespace sparsesync {

Transfers::Transfers(int lanes, const Deadline& deadline)
    : most_lanes_(static_cast<std::size_t>(std::max(lanes, 0))),
      lane_deadline_(deadline.stopped_by(stop_.get_token())) {}

void Transfers::add(Task task) {
  const std::lock_guard lock(mutex_);
  if (stop_.stop_requested()) return;
  // A lane must not allocate outside its task, where nothing would catch the failure.
  const std::size_t tasks = is_done_.size() + waiting_.size() + 1;
  if (is_done_.capacity() < tasks) is_done_.reserve(2 * tasks);
  waiting_.push_back(std::move(task));
  has_work_.notify_one();
  add_lane_if_useful();
}

void Transfers::widen(std::size_t most) {
  const std::lock_guard lock(mutex_);
  if (stop_.stop_requested() || most_lanes_ == 0 || most_lanes_ >= most || waiting_.empty()) return;
  ++most_lanes_;
  add_lane_if_useful();
}

void Transfers::add_lane_if_useful() {
  const std::size_t unfinished = is_done_.size() - done_in_a_row_ + waiting_.size();
  try {
    if (lanes_.size() >= std::min(most_lanes_, unfinished)) return;
    lanes_.reserve(most_lanes_);
    lanes_.push_back(start_thread([this] { serve(); }));
  } catch (const StoreError&) {
    // Out of threads: the other lanes do the work, or else the caller.
  }
}

void Transfers::wait(std::size_t count, const Deadline& deadline, std::string_view doing) {
  std::unique_lock lock(mutex_);
  while (done_in_a_row_ < count) {
    if (failure_) std::rethrow_exception(failure_);
    if (lanes_.empty()) {
      run_next(lock, deadline);
      continue;
    }
    const std::size_t before = done_in_a_row_;
    wait_until(
        has_progress_, lock, [&] { return failure_ || done_in_a_row_ != before; }, deadline, doing);
  }
}

std::size_t Transfers::done_in_a_row() {
  const std::lock_guard lock(mutex_);
  return done_in_a_row_;
}

std::size_t Transfers::cancel() {
  {
    const std::lock_guard lock(mutex_);
    stop_.request_stop();
    has_work_.notify_all();
  }
  lanes_.clear();
  return is_done_.size();
}

void Transfers::serve() {
  std::unique_lock lock(mutex_);
  const auto is_over = [&] { return failure_ || stop_.stop_requested(); };
  while (true) {
    has_work_.wait(lock, [&] { return is_over() || !waiting_.empty(); });
    if (is_over()) return;
    run_next(lock, lane_deadline_);
  }
}

void Transfers::run_next(std::unique_lock<std::mutex>& lock, const Deadline& deadline) {
  Task task = std::move(waiting_.front());
  waiting_.pop_front();
  const std::size_t number = is_done_.size();
  is_done_.push_back(false);
  std::exception_ptr failure;
  lock.unlock();
  try {
    task(deadline);
  } catch (...) {
    failure = std::current_exception();
  }
  task = nullptr;
  lock.lock();
  is_done_[number] = !failure;
  if (!failure_) failure_ = std::move(failure);
  while (done_in_a_row_ < is_done_.size() && is_done_[done_in_a_row_]) ++done_in_a_row_;
  has_progress_.notify_all();
}

}  // namespace sparsesync
