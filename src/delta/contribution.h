#pragma once

#include <cstdint>
#include <vector>

#include "delta/table.h"
#include "sparsesync/group.h"

namespace sparsesync {

// One writer's share of a delta.
struct Contribution {
  std::vector<PartSum> old_sums;  // Of the parts that it coded.
  std::vector<PartSum> new_sums;  // Of replicas too.
  std::vector<Twin> twins;
  std::vector<BucketRef> buckets;
  std::uint64_t changed = 0;
};

struct Encoded {
  Table table;
  std::uint64_t changed = 0;
};

// Collective: every rank gets the same table, which leaves the profile unset. Throws MismatchError
// unless the ranks' parts tile every tensor.
Encoded merge_contributions(const Contribution& mine, const Schema& schema, bool is_anchor,
                            Group& group, const Deadline& deadline);

}  // namespace sparsesync
