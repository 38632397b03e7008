#pragma once

#include <atomic>

#include "maintain/anchors.h"
#include "maintain/retention.h"

namespace sparsesync {

// What a publisher does for its stream after each commit: the index, anchors and retention.
class Maintenance {
 public:
  // A publisher that `inherits` a history makes sure that it can be read, or else adds an anchor.
  Maintenance(StreamClient& client, std::optional<std::uint64_t> keep, bool inherits)
      : client_(client), keep_(keep), must_check_history_(inherits) {}

  struct Outcome {
    std::uint64_t anchor_bytes = 0;  // Of one that it added.
    std::string warning;             // Only the leader's.
  };
  // `weights` are the tip's, or null if they are not at hand. It fills in `outcome` as it goes.
  void follow_commit(const Manifest& tip, const DigestedWeights* weights,
                     const UploadOptions& options, Outcome& outcome, GroupCall& call);
  // Whether the next commit should bring its weights. Any thread may call.
  [[nodiscard]] bool wants_anchor() const { return wants_anchor_; }
  // An upload may have left objects behind.
  void note_failed_upload() { collected_up_to_.reset(); }

 private:
  bool needs_anchor(const Manifest& tip, const Index& index, const Deadline& deadline);
  void retain(const Manifest& tip, const Index& index, const Deadline& deadline);

  StreamClient& client_;
  std::optional<std::uint64_t> keep_;
  bool must_check_history_;
  std::optional<std::string> gap_;  // In the history, until an anchor comes after it.
  std::optional<std::uint64_t> collected_up_to_;
  std::optional<std::uint64_t> first_version_;
  KnownAnchors known_anchors_;
  std::atomic<bool> wants_anchor_ = false;
};

}  // namespace sparsesync
