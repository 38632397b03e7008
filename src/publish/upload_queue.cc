#include "publish/upload_queue.h"

#include <future>
#include <utility>

#include "base/threads.h"
#include "base/waiting.h"

namespace sparsesync {

struct UploadQueue::Outcome final : PendingPublish {
  explicit Outcome(std::shared_ptr<Runtime> clock) : runtime(std::move(clock)) {}

  [[nodiscard]] bool done() const override {
    return report.wait_for(Seconds(0)) == std::future_status::ready;
  }

  Report result(const CallOptions& call) override {
    const Deadline deadline = Deadline(call, runtime).for_waiting();
    while (report.wait_for(kDeadlineInterval) != std::future_status::ready)
      deadline.check("waiting for the upload");
    is_reported = true;
    return report.get();
  }

  std::shared_ptr<Runtime> runtime;
  std::promise<Report> promise;
  const std::shared_future<Report> report = promise.get_future();
  std::atomic<bool> is_reported = false;
};

std::shared_ptr<PendingPublish> UploadQueue::add(std::function<Report()> upload) {
  auto outcome = std::make_shared<Outcome>(runtime_);
  const std::lock_guard lock(mutex_);
  // A thread that has emptied the queue does not take the lock again, so joining it here is safe.
  failed_.reserve(failed_.size() + unfinished_.size() + 1);
  if (unfinished_.empty()) thread_ = start_thread([this] { serve(); });
  unfinished_.emplace_back(std::move(upload), outcome);
  return outcome;
}

// An outcome is set under the lock, so that whoever learns of it finds the queue without it.
void UploadQueue::serve() {
  for (std::unique_lock lock(mutex_); !unfinished_.empty(); unfinished_.pop_front()) {
    auto& [upload, outcome] = unfinished_.front();
    lock.unlock();
    try {
      Report report = std::exchange(upload, nullptr)();
      lock.lock();
      outcome->promise.set_value(std::move(report));
    } catch (...) {
      lock.lock();
      outcome->promise.set_exception(std::current_exception());
      failed_.push_back(outcome);
    }
    changed_.notify_all();
  }
}

std::size_t UploadQueue::wait(std::size_t most, const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  wait_until(
      changed_, lock, [&] { return unfinished_.size() <= (failed_.empty() ? most : 0); }, deadline,
      "waiting for earlier versions to upload");
  return unfinished_.size();
}

bool UploadQueue::is_empty() {
  const std::lock_guard lock(mutex_);
  return unfinished_.empty();
}

void UploadQueue::report_failure() {
  const std::lock_guard lock(mutex_);
  for (const std::shared_ptr<Outcome>& outcome : std::exchange(failed_, {})) {
    if (!outcome->is_reported) outcome->report.get();
  }
}

}  // namespace sparsesync
