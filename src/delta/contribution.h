#pragma once

#include <cstdint>
#include <vector>

#include "delta/part_sums.h"
#include "format/table.h"

namespace sparsesync {

// One writer's share of a delta.
struct Contribution {
  std::vector<PartSum> old_sums;  // Of the parts that it coded.
  std::vector<PartSum> new_sums;  // Of replicas too.
  std::vector<Twin> twins;        // The same on every rank.
  std::vector<BucketRef> buckets;
  std::uint64_t changed = 0;
};

struct Encoded {
  Table table;
  std::uint64_t changed = 0;
  TensorDigests old_digests;  // As computed from the old values that were used.
};

// Collective: every rank gets the same table, which leaves the profile unset. Throws MismatchError
// unless the ranks' parts tile every tensor.
Encoded merge_contributions(Contribution mine, const Schema& schema, bool is_anchor, Work& work);

}  // namespace sparsesync
