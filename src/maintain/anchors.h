#pragma once

#include "maintain/shared_upload.h"
#include "stream/client.h"

// Anchors that are added beside a version's delta.
namespace sparsesync {

// Downloads an anchor, and checks its checksums.
[[nodiscard]] bool is_sound(StreamClient& client, const Manifest& manifest, const DataRef& anchor,
                            const Deadline& deadline);

std::uint64_t expected_anchor_bytes(const Schema& schema);
// Whether replaying the deltas since the newest anchor costs more than `share` of a new anchor.
[[nodiscard]] bool is_anchor_due(StreamReader& reader, const Manifest& tip, const Index& index,
                                 const Deadline& deadline, double share = 1);

struct AnchorOptions {
  UploadOptions upload;
  bool replaces_damaged = false;
  bool reads_back = false;
};

// `weights` must be the version, or else this throws CorruptError. Returns the bytes that it added,
// which is zero if another anchor came first. Only the leader learns those.
std::uint64_t write_anchor(StreamReader& reader, const Manifest& manifest,
                           const DigestedWeights& weights, const AnchorOptions& options,
                           GroupCall& call);

// The version's own. Null if it has none or has lost them, since an anchor serves without.
std::shared_ptr<const Cuts> cuts_for_anchor(StreamReader& reader, const Manifest& manifest,
                                            const Deadline& deadline);

// Verifies the version's anchor, or builds one from the stream. Returns the bytes that it added.
// With `reads_back`, its record says that it is sound, which spares a publisher the download.
std::uint64_t ensure_anchor(StreamClient& client, const ManifestPtr& manifest, GroupCall& call,
                            bool reads_back = false);

}  // namespace sparsesync
