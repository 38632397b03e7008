#pragma once

#include <atomic>

#include "maintain/anchors.h"
#include "maintain/retention.h"

namespace sparsesync {

// What a publisher does for its stream after each commit: the index, anchors and retention.
class Maintenance {
 public:
  Maintenance(StreamClient& client, std::optional<std::uint64_t> keep)
      : client_(client), keep_(keep) {}

  // `weights` are the tip's, or null if they are not at hand. Sets `anchor_bytes` if it adds one.
  void follow_commit(const Manifest& tip, const DigestedWeights* weights,
                     const UploadOptions& options, std::uint64_t& anchor_bytes, GroupCall& call);

  // Whether the next commit should bring its weights. Any thread may call.
  [[nodiscard]] bool wants_anchor() const { return wants_anchor_; }

 private:
  StreamClient& client_;
  std::optional<std::uint64_t> keep_;
  KnownAnchors known_anchors_;
  std::atomic<bool> wants_anchor_ = false;
};

}  // namespace sparsesync
