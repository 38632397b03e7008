#include "sync/outbox.h"

#include <utility>

#include "base/waiting.h"

namespace sparsesync {

class Outbox::Job final : public PendingPublish {
 public:
  Job(std::function<Report()> upload, std::shared_ptr<Runtime> runtime)
      : upload_(std::move(upload)), runtime_(std::move(runtime)) {}

  [[nodiscard]] bool done() const override {
    const std::lock_guard lock(mutex_);
    return is_done_;
  }

  Report result(const CallOptions& call) override {
    std::unique_lock lock(mutex_);
    wait_until(
        finished_, lock, [&] { return is_done_; }, Deadline(call, runtime_),
        "waiting for the upload");
    is_reported_ = true;
    if (failure_) std::rethrow_exception(failure_);
    return report_;
  }

  // Whether it succeeded. Nobody learns of it before mark_done().
  bool run() {
    try {
      report_ = std::exchange(upload_, nullptr)();
    } catch (...) {
      failure_ = std::current_exception();
    }
    return !failure_;
  }

  void mark_done() {
    const std::lock_guard lock(mutex_);
    is_done_ = true;
    finished_.notify_all();
  }

  [[nodiscard]] std::exception_ptr unreported_failure() const {
    const std::lock_guard lock(mutex_);
    return is_reported_ ? nullptr : failure_;
  }

 private:
  std::function<Report()> upload_;
  std::shared_ptr<Runtime> runtime_;
  mutable std::mutex mutex_;
  std::condition_variable finished_;
  bool is_done_ = false;
  bool is_reported_ = false;
  Report report_;
  std::exception_ptr failure_;
};

std::shared_ptr<PendingPublish> Outbox::add(std::function<Report()> upload) {
  auto job = std::make_shared<Job>(std::move(upload), runtime_);
  const std::lock_guard lock(mutex_);
  // A thread that has emptied the queue does not take the lock again, so joining it here is safe.
  if (unfinished_.empty()) thread_ = std::jthread([this] { serve(); });
  unfinished_.push_back(job);
  return job;
}

void Outbox::serve() {
  std::unique_lock lock(mutex_);
  while (!unfinished_.empty()) {
    const std::shared_ptr<Job> job = unfinished_.front();
    lock.unlock();
    const bool has_succeeded = job->run();
    lock.lock();
    if (!has_succeeded) {
      failed_.push_back(job);
      any_failed_ = true;
    }
    unfinished_.pop_front();
    job->mark_done();
    changed_.notify_all();
  }
}

std::size_t Outbox::wait(std::size_t most, const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  wait_until(
      changed_, lock, [&] { return unfinished_.size() <= most; }, deadline,
      "waiting for earlier versions to upload");
  return unfinished_.size();
}

bool Outbox::take_any_failed() {
  const std::lock_guard lock(mutex_);
  return std::exchange(any_failed_, false);
}

void Outbox::report_failure() {
  const std::lock_guard lock(mutex_);
  for (const std::shared_ptr<Job>& job : std::exchange(failed_, {})) {
    if (const std::exception_ptr failure = job->unreported_failure())
      std::rethrow_exception(failure);
  }
}

}  // namespace sparsesync
