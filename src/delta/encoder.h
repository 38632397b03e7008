#pragma once

#include <cstdint>
#include <vector>

#include "delta/digests.h"
#include "format/cut_sums.h"

namespace sparsesync {

struct EncodeOptions {
  ExpectedSchema expected;
  const TensorMap* old = nullptr;              // Null for an anchor.
  const TensorDigests* old_digests = nullptr;  // If they are known.
  std::vector<Twin> twins;  // Known ones. If there are none, whole weights are searched for ties.
  Profile profile = Profile::kSmallest;
  std::uint64_t bucket_bytes = kGrownBucketBytes;
  // For each tensor, whether its old values are lost, so that it goes whole. Empty for none.
  std::vector<bool> is_lost;
  UndoLog* undo_log = nullptr;       // If `old` is a snapshot that is to move on to the weights.
  std::uint64_t writer = 0;          // The rank.
  std::shared_ptr<const Cuts> cuts;  // Null without a split.
};

// What one rank has encoded of a delta.
struct EncodedShare {
  std::vector<PartSum> old_sums;  // Of the parts that were coded.
  std::vector<PartSum> new_sums;  // Of replicas too.
  std::vector<Twin> twins;        // The same on every rank.
  std::vector<BucketRef> buckets;
  std::uint64_t changed = 0;
};

struct EncodeResult {
  Table table;
  std::uint64_t changed = 0;
  TensorDigests old_digests;  // As computed from the old values that were used.
  std::optional<CutSums> cut_sums;
};

// Reads the weights once, and gives their buckets to `sink` on the calling thread.
EncodedShare encode(Source& weights, const EncodeOptions& options, const BucketSink& sink,
                    CallContext& context);

// Completes a table that has its digests and buckets. Throws MismatchError if a twin has turned out
// to differ from its original.
void finish_table(EncodeResult& result, std::vector<Twin> twins, const EncodeOptions& options);

}  // namespace sparsesync
