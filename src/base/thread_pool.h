#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace sparsesync {

void require_thread_count(int threads);

// Lives for one call into the library and starts its threads on first use, so that no thread is
// left behind for a fork to lose.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  [[nodiscard]] std::size_t size() const { return size_; }

  // Runs task(0) to task(count - 1), the caller among the threads. Rethrows the first exception.
  void run(std::size_t count, const std::function<void(std::size_t)>& task);

 private:
  void serve(std::size_t rounds_seen);
  void take_tasks();

  std::size_t size_;
  std::mutex mutex_;
  std::condition_variable changed_;
  const std::function<void(std::size_t)>* task_ = nullptr;
  std::size_t count_ = 0;
  std::atomic<std::size_t> next_ = 0;
  std::atomic<bool> has_failed_ = false;
  std::size_t round_ = 0;
  std::size_t busy_ = 0;
  bool closing_ = false;
  std::exception_ptr failure_;
  std::vector<std::jthread> helpers_;
};

}  // namespace sparsesync
