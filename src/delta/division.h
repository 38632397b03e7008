#pragma once

#include <vector>

#include "base/work.h"
#include "format/table.h"

namespace sparsesync {

// How the ranks share out a set of weights: each distinct block goes to one of the ranks that hold
// it, so that all have about the same to do.
struct Division {
  // One whole shard for each tensor that any rank holds, tied if it is so on every rank.
  std::vector<ShardInfo> tensors;
  std::vector<bool> is_replica;  // For each of this rank's shards.
  Hash128 listing{};             // Of this rank's shards.
  Hash128 all_listings{};

  // The tied tensors. Given `digests`, only those that are equal there too.
  [[nodiscard]] std::vector<Twin> twins(const Schema& schema, const TensorDigests* digests) const;
};

// Collective. Throws MismatchError, naming the tensor, unless the ranks' shards agree on each
// tensor and tile it. `earlier` may be null, and is returned if no rank's shards have changed.
std::shared_ptr<const Division> divide(const Source& weights,
                                       std::shared_ptr<const Division> earlier, Work& work);

}  // namespace sparsesync
