#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "sparsesync/delta.h"
#include "sparsesync/quantization.h"
#include "sparsesync/runtime.h"
#include "sparsesync/split.h"
#include "sparsesync/store.h"
#include "sparsesync/tracker.h"
#include "sparsesync/weights.h"

namespace sparsesync {

enum class SnapshotPlace : std::uint8_t { kHost, kDevice };

struct Report;

struct PublisherOptions {
  // A checkpoint that is version 0. It sets the names, shapes and dtypes, and supplies side files.
  std::optional<std::filesystem::path> base;
  // False where every worker has the base.
  bool upload_base = true;
  // Continue the stream if there is one, and fence out its earlier publisher.
  bool resume = false;
  // Cast float tensors to BF16 or F16. A base that has this dtype keeps its others too.
  std::optional<DType> dtype;
  Profile profile = Profile::kSmallest;
  // Retain at least this many versions, and delete what they do not need.
  std::optional<std::uint64_t> keep;
  // The size of a transfer. With zero it follows the delta's size, from 256 KiB to 8 MiB.
  std::uint64_t bucket_bytes = 0;
  int threads = default_threads();
  // Keep the snapshot in a nameless file in this folder instead of in memory.
  std::optional<std::filesystem::path> snapshot_dir;
  std::shared_ptr<Runtime> runtime = system_runtime();
  // The ranks that hold the weights between them. Every rank then makes every call but close().
  std::shared_ptr<Group> group;
  // Takes the place of the snapshot.
  std::shared_ptr<Tracker> tracker;
  // Where the copy of weights that are on a GPU is kept. On the host it crosses the bus at each
  // publish. What a device has no room for stays on the host, with a warning in the report.
  SnapshotPlace snapshot = SnapshotPlace::kHost;
  Split split;
  // Send the linear layers as FP8, and other floats as `dtype` or else BF16. A base that is
  // quantized brings its own scheme, and needs neither of these two.
  std::optional<Quantization> quantize;
  std::vector<std::string> quantize_skip;  // Shell patterns for more tensors to leave as they are.
  // Told of each version, by the thread that has committed it. It must not throw.
  std::function<void(const Report&)> on_commit;
};

struct PublishOptions {
  std::string metadata = "{}";  // A JSON object.
  bool full = false;            // Send an anchor. Names, dtypes and shapes may then change.
  // A checkpoint folder. Its config and tokenizer files replace the stream's of the same names, or
  // all of the stream's in a full version.
  std::optional<std::filesystem::path> side_files;
  CallOptions call;
};

struct Report {
  std::uint64_t version = 0;
  std::string digest;
  bool full = false;
  std::uint64_t changed = 0;  // Elements. A byte of a packed dtype counts as one.
  std::uint64_t elements = 0;
  std::uint64_t bytes = 0;  // What a worker that is in step downloads.
  std::uint64_t dense_bytes = 0;
  std::uint64_t anchor_bytes = 0;  // Of an anchor that was written beside the delta.
  double encode_seconds = 0;       // For which the weights had to stay still.
  double upload_seconds = 0;  // From then, or from the end of the upload before, to the commit.
  // Why the anchor or the retention that followed the commit failed, both of which are tried again,
  // or that a device had no room for the snapshot.
  std::string warning;
  std::string backend = "host";  // "cuda" if any weights were computed on a GPU.
  std::uint64_t bus_bytes = 0;   // What this rank copied between host and devices, either way.
};

// A version on its way to the store. Any thread may call.
class PendingPublish {
 public:
  virtual ~PendingPublish() = default;
  [[nodiscard]] virtual bool done() const = 0;
  // Waits for the commit, and throws what made it fail.
  virtual Report result(const CallOptions& call = {}) = 0;
};

// Appends versions to a stream. Without a tracker, it holds one copy of its share of the weights.
// Calls take turns.
class Publisher {
 public:
  // With a base, and no stream yet, this commits version 0.
  explicit Publisher(std::shared_ptr<Store> store, PublisherOptions options = {},
                     const CallOptions& call = {});
  // Waits for uploads. Only close() reports their failure.
  ~Publisher();
  Publisher(const Publisher&) = delete;
  Publisher& operator=(const Publisher&) = delete;

  // Returns once the version is committed. After a failure, the next publish carries the change.
  Report publish(Source& weights, const PublishOptions& options = {});

  // Returns once the weights have been read, and blocks while two versions are in flight, or one in
  // a group. A failure that result() has not reported is thrown by the next publish, or by close().
  std::shared_ptr<PendingPublish> publish_async(Source& weights,
                                                const PublishOptions& options = {});

  // What a user should hear of, such as tensors that keep the base's values. Each is given once.
  std::vector<std::string> take_advice();
  // Waits for uploads and frees the snapshot.
  void close(const CallOptions& call = {});

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace sparsesync
