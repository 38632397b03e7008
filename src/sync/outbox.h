#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "sparsesync/publisher.h"

namespace sparsesync {

// Runs uploads one after another, on a thread that exists only while there are some.
// One thread at a time may call.
class Outbox {
 public:
  static constexpr std::size_t kDepth = 2;

  explicit Outbox(std::shared_ptr<Runtime> runtime) : runtime_(std::move(runtime)) {}
  ~Outbox() = default;  // Waits for the uploads.

  std::shared_ptr<PendingPublish> add(std::function<Report()> upload);

  // Waits until at most `most` uploads are unfinished, and returns how many are.
  std::size_t wait(std::size_t most, const Deadline& deadline);
  // Whether an upload has failed since the last call.
  bool take_any_failed();
  // Throws the oldest failure that nobody has been told of. That counts as telling of them all.
  void report_failure();

 private:
  class Job;

  void serve();

  std::shared_ptr<Runtime> runtime_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<Job>> unfinished_;
  std::vector<std::shared_ptr<Job>> failed_;
  bool any_failed_ = false;
  std::jthread thread_;
};

}  // namespace sparsesync
