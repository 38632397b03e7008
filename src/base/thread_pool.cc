#include "base/thread_pool.h"

#include <algorithm>
#include <utility>

#include "base/bounds.h"
#include "base/bus_meter.h"
#include "base/fail.h"
#include "base/raw.h"
#include "base/threads.h"

namespace sparsesync {

void require_thread_count(int threads) {
  if (threads < 1 || threads > limits::kThreads) {
    fail<std::invalid_argument>("threads must be from 1 to {}, not {}", limits::kThreads, threads);
  }
}

ThreadPool::ThreadPool(int threads) : size_(static_cast<std::size_t>(threads)) {
  require_thread_count(threads);
}

ThreadPool::~ThreadPool() {
  const std::lock_guard lock(mutex_);
  closing_ = true;
  changed_.notify_all();
}

void ThreadPool::run(std::size_t count, const std::function<void(std::size_t)>& task) {
  if (size_ == 1 || count <= 1) {
    for (std::size_t i = 0; i < count; ++i) task(i);
    return;
  }
  helpers_.reserve(size_);
  std::unique_lock lock(mutex_);
  while (helpers_.size() + 1 < std::min(size_, count)) {
    try {
      helpers_.push_back(start_thread([this, rounds_seen = round_, meter = BusMeter::current()] {
        BusMeter::current() = meter;
        serve(rounds_seen);
      }));
    } catch (const StoreError&) {
      break;  // The process is at a limit, and fewer threads give the same result.
    }
  }
  task_ = &task;
  count_ = count;
  next_ = 0;
  has_failed_ = false;
  busy_ = helpers_.size();
  ++round_;
  changed_.notify_all();
  lock.unlock();
  take_tasks();
  lock.lock();
  changed_.wait(lock, [this] { return busy_ == 0; });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::serve(std::size_t rounds_seen) {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return closing_ || round_ != rounds_seen; });
    if (closing_) return;
    rounds_seen = round_;
    lock.unlock();
    take_tasks();
    lock.lock();
    if (--busy_ == 0) changed_.notify_all();
  }
}

void ThreadPool::take_tasks() {
  try {
    // Neighbouring tasks go to one thread, which reads ahead from each into the next. The runs
    // shrink, so that the threads end together.
    for (std::size_t first = next_; first < count_;) {
      const std::size_t end = first + divide_up(count_ - first, 2 * size_);
      if (!next_.compare_exchange_weak(first, end)) continue;
      for (; first < end && !has_failed_; ++first) (*task_)(first);
    }
  } catch (...) {
    next_ = count_;
    has_failed_ = true;
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
  }
}

}  // namespace sparsesync
