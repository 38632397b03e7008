#pragma once

#include <cstdint>
#include <vector>

#include "delta/contribution.h"
#include "delta/intake.h"
#include "delta/snapshot.h"
#include "format/bucket.h"

namespace sparsesync {

struct EncodeOptions {
  Expectation expected;
  const Layout* old = nullptr;                 // Null for an anchor.
  const TensorDigests* old_digests = nullptr;  // If they are known.
  std::vector<Twin> twins;  // Known ones. If there are none, a lone rank looks for ties.
  Profile profile = Profile::kSmallest;
  std::uint64_t bucket_bytes = kGrownBucketBytes;
  // For each tensor, whether its old values are lost, so that it goes whole. Empty for none.
  std::vector<bool> is_lost;
  // Moves the snapshot that holds the old values on to the new ones.
  SnapshotStep* step = nullptr;
};

// Collective. Reads the weights once, and gives this rank's buckets to `sink` on the calling
// thread.
Encoded encode(Source& weights, const EncodeOptions& options, const BucketSink& sink, Work& work);

}  // namespace sparsesync
