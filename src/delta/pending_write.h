#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"
#include "delta/live_weights.h"

namespace sparsesync {

// A verified change to the live weights. It exchanges nothing with other ranks.
class PendingWrite {
 public:
  // A chain, and the sums that it gave for some parts.
  struct Replay {
    Chain chain;
    std::vector<PartSum> results;
  };

  // `replays` are those that made the patch. What it lacks is replayed again as it
  // is written.
  explicit PendingWrite(std::shared_ptr<const LiveWeights> live, Patch patch = {},
                        std::vector<Replay> replays = {});

  [[nodiscard]] bool is_undoable() const { return patch_.is_complete(); }
  [[nodiscard]] std::vector<std::size_t> changed_tensors() const;
  [[nodiscard]] const Patch& patch() const { return patch_; }

  // It does not stop for a deadline. If an undoable write fails, it is taken back.
  void write(Direction direction, int threads);

 private:
  void write_replay(const Replay& replay, CallContext& context) const;
  void verify_overlaps(CallContext& context) const;

  std::shared_ptr<const LiveWeights> live_;
  Patch patch_;
  std::vector<Replay> replays_;
  std::vector<PartSum> overlapping_;  // Only a write can show that these results go together.
};

}  // namespace sparsesync
