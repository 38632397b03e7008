#pragma once

#include "delta/chain_source.h"
#include "ranks/shard_assignment.h"
#include "ranks/totals.h"
#include "stream/upload.h"

// The steps of an upload that the ranks of a group make together.
namespace sparsesync {

struct UploadOptions {
  Profile profile = Profile::kSmallest;
  std::uint64_t bucket_bytes = kGrowingBuckets;
  const ShardAssignment* assignment = nullptr;  // Of the weights. A group needs it.
  std::shared_ptr<const Cuts> cuts;
};

// Encodes weights into the upload, against `old` or else as an anchor. Throws CorruptError unless
// both turn out to have their digests.
EncodeResult encode_into(Upload& upload, const DigestedWeights& weights, const DigestedWeights* old,
                         const UploadOptions& options, GroupCall& call);

// Returns once every rank's buckets are stored, and only the leader can remove its own.
void await_every_rank(Upload& upload, GroupCall& call);

}  // namespace sparsesync
