#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "sparsesync/runtime.h"
#include "sparsesync/weights.h"

namespace sparsesync {

// Notes which elements change between two publishes, and their first old bits, so that a Publisher
// needs no copy of the weights. It serves one Publisher, and notes nothing before the first
// publish. A write that it does not see costs bytes and never correctness: that tensor is sent
// whole. Calls take turns, and none is collective.
class Tracker {
 public:
  explicit Tracker(int threads = default_threads());
  ~Tracker();
  Tracker(const Tracker&) = delete;
  Tracker& operator=(const Tracker&) = delete;

  // These surround a write to some of the weights, which are copied for that long.
  void begin_step(Source& weights, const CallOptions& call = {});
  void end_step(Source& weights, const CallOptions& call = {});

  // Does the write itself, with no copy: each shard of `master` is cast into the shard of `working`
  // that has its name and box.
  void cast(Source& master, Target& working, const CallOptions& call = {});

  // The memory that it holds between steps.
  [[nodiscard]] std::uint64_t bytes() const;
  // The tensors that the newest publish had to send whole.
  [[nodiscard]] std::vector<std::string> missed() const;

 private:
  friend struct TrackerAccess;
  class Impl;

  std::unique_ptr<Impl> impl_;
};

}  // namespace sparsesync
