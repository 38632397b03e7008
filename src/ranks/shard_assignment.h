#pragma once

#include <vector>

#include "format/table.h"
#include "ranks/collective.h"

namespace sparsesync {

// How the ranks share out a set of weights: each distinct block goes to one of the ranks that hold
// it, so that all have about the same to do.
struct ShardAssignment {
  // One whole shard for each tensor that any rank holds, tied if it is so on every rank.
  std::vector<ShardInfo> tensors;
  std::vector<bool> is_replica;   // For each of this rank's shards.
  std::vector<ShardInfo> shards;  // This rank's.
  Hash128 all_listings{};         // Stands for every rank's shards.

  // The tied tensors that have equal digests.
  [[nodiscard]] std::vector<Twin> twins(const Schema& schema, const TensorDigests& digests) const;
};

// Throws MismatchError, naming the tensor, unless the ranks' shards agree on each
// tensor and tile it. `earlier` may be null, and is returned if no rank's shards have changed.
std::shared_ptr<const ShardAssignment> assign_shards(const Source& weights,
                                                     std::shared_ptr<const ShardAssignment> earlier,
                                                     GroupCall& call);

}  // namespace sparsesync
