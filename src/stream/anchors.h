#pragma once

#include "stream/courier.h"

// Anchors that are added beside a version's delta.
namespace sparsesync {

// Downloads an anchor, and checks its checksums.
[[nodiscard]] bool is_sound(Courier& courier, const Manifest& manifest, const PayloadRef& anchor,
                            const Deadline& deadline);

std::uint64_t expected_anchor_bytes(const Schema& schema);
// Whether replaying the deltas since the newest anchor costs more than a new anchor would.
[[nodiscard]] bool is_anchor_due(StreamReader& reader, const Manifest& tip, const Index& index,
                                 const Deadline& deadline);

struct AnchorOptions {
  std::uint64_t bucket_bytes = kGrowingBuckets;
  bool replaces_damaged = false;
  std::optional<std::vector<Twin>> twins;  // Needed in a group. A lone rank looks for them.
};

// `weights` must be the version, or else this throws CorruptError. Returns the bytes that it added,
// which is zero if another anchor came first. It is collective, and only the leader learns those.
std::uint64_t write_anchor(StreamReader& reader, const Manifest& manifest, Source& weights,
                           const AnchorOptions& options, Work& work);

// Verifies the version's anchor, or builds one from the stream. Returns the bytes that it added.
std::uint64_t ensure_anchor(Courier& courier, const ManifestPtr& manifest, Work& work);

}  // namespace sparsesync
