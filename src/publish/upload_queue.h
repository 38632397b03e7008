#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "sparsesync/publisher.h"

namespace sparsesync {

// Runs the uploads of publish_async one after another, on a thread that exists only while there are
// some. One thread at a time may call.
class UploadQueue {
 public:
  static constexpr std::size_t kDepth = 2;

  explicit UploadQueue(std::shared_ptr<Runtime> runtime) : runtime_(std::move(runtime)) {}
  ~UploadQueue() = default;  // Waits for the uploads.

  std::shared_ptr<PendingPublish> add(std::function<Report()> upload);

  // Waits until at most `most` uploads are unfinished, or none if one has failed, and returns how
  // many are.
  std::size_t wait(std::size_t most, const Deadline& deadline);
  [[nodiscard]] bool is_empty();
  // Throws the oldest failure that nobody has been told of. That counts as telling of them all.
  void report_failure();

 private:
  struct Outcome;

  void serve();

  std::shared_ptr<Runtime> runtime_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<std::function<Report()>, std::shared_ptr<Outcome>>> unfinished_;
  std::vector<std::shared_ptr<Outcome>> failed_;
  std::jthread thread_;
};

}  // namespace sparsesync
