#pragma once

#include <memory>
#include <optional>

#include "base/bus_meter.h"
#include "delta/digested_weights.h"
#include "delta/encoder.h"
#include "format/records.h"
#include "ranks/shard_assignment.h"

namespace sparsesync {

// A BucketSink for buckets that their maker keeps too.
using KeptBucketSink = std::function<void(const SharedBytes& bucket)>;

// A delta that is encoded, with this rank's buckets.
struct EncodedDelta : EncodeResult {
  std::vector<SharedBytes> buckets;
  bool is_uploading = false;  // The committer got each bucket as it was made.
};

// A version between the reading of its weights and its commit. It has the delta, the weights, or
// both.
struct PendingVersion {
  std::optional<EncodedDelta> delta;
  std::shared_ptr<const DigestedWeights> weights;     // They stay still until it is committed.
  std::shared_ptr<const ShardAssignment> assignment;  // Of the weights, in a group.
  VersionKind kind = VersionKind::kDelta;  // A delta that has nothing to lead from is an anchor.
  std::string metadata = "{}";
  SideFiles side_files;
  Seconds encode_time{0};
  DeviceUse device_use;  // Before its commit.
  std::string warning;
  std::shared_ptr<const Cuts> cuts;  // Null without a split.
};

}  // namespace sparsesync
