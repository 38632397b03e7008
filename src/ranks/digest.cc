#include "model/casts.h"
#include "ranks/kept_share.h"
#include "ranks/shard_assignment.h"
#include "ranks/totals.h"
#include "sparsesync/delta.h"

namespace sparsesync {

std::string digest(Source& weights, const DigestOptions& options) {
  require_cast_dtype(options.dtype);

  GroupCall call(options.threads, Deadline(options.call), options.group);
  const ModelFacts* facts = facts_of(weights);
  if (call.ranks.is_alone()) {
    return to_hex(digest_weights(weights, call, choose_dtypes(options.dtype, facts)).digest());
  }
  ModelDigests model;
  call.run("take a digest", [&] {
    std::optional<KeptShare> share;
    Source& mine = weights.is_one_pass() ? share.emplace(weights, std::nullopt, call) : weights;
    const std::vector<ShardInfo> tensors = assign_shards(mine, nullptr, call)->tensors;
    const Schema schema = cast_schema(tensors, choose_dtypes(options.dtype, facts));
    model = digest_together(mine, {&schema, Casting::kFromAnyFloat, {}, Coverage::kPart}, nullptr,
                            call);
  });
  return to_hex(model.digest());
}

}  // namespace sparsesync
