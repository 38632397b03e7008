#include "ranks/shard_assignment.h"
#include "ranks/totals.h"
#include "sparsesync/delta.h"

namespace sparsesync {

std::string digest(Source& weights, const DigestOptions& options) {
  require_cast_dtype(options.dtype);
  const DTypeChoice choice{.dtype = options.dtype};
  GroupCall call(options.threads, Deadline(options.call), options.group);
  if (call.ranks.is_alone()) return to_hex(digest_weights(weights, call, choice).digest());
  ModelDigests model;
  call.run("take a digest", [&] {
    const Schema schema = cast_schema(assign_shards(weights, nullptr, call)->tensors, choice);
    model = digest_together(weights, {&schema, Casting::kFromAnyFloat, {}, Coverage::kPart},
                            nullptr, call);
  });
  return to_hex(model.digest());
}

}  // namespace sparsesync
