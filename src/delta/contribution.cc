#include "delta/contribution.h"

#include <algorithm>

namespace sparsesync {

Encoded merge_contributions(Contribution mine, const Schema& schema, bool is_anchor, Work& work) {
  Encoded all;
  Table& table = all.table;
  Buffer out;
  put_varint(out, mine.changed);
  for (const BucketRef& bucket : mine.buckets) put_bucket_ref(out, bucket);
  for (const Buffer& message : work.team.gather(std::move(out), work.deadline)) {
    WireReader reader(message, kRankMessage);
    all.changed += reader.varint();
    while (!reader.at_end()) table.buckets.push_back(take_bucket_ref(reader, schema));
  }
  table.digests = add_up(schema, gather_sums(std::move(mine.new_sums), schema, work));
  table.to = model_digest(schema, table.digests);
  if (!is_anchor) {
    all.old_digests = add_up(schema, gather_sums(std::move(mine.old_sums), schema, work));
    table.from = model_digest(schema, all.old_digests);
  }
  table.twins = std::move(mine.twins);
  std::sort(table.twins.begin(), table.twins.end(),
            [](const Twin& a, const Twin& b) { return a.tensor < b.tensor; });
  return all;
}

}  // namespace sparsesync
