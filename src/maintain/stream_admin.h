#pragma once

#include "maintain/audit.h"
#include "maintain/compactor.h"
#include "maintain/retention.h"

namespace sparsesync {

struct VersionRecord {
  ManifestPtr manifest;
  bool is_retained = false;
  bool has_side_anchor = false;
  std::vector<DataRef> spans;  // That end here.
};

struct AddedAnchor {
  std::uint64_t version = 0;
  std::uint64_t bytes = 0;  // Zero if the version had a sound anchor.
};

struct VersionComparison {
  std::uint64_t version = 0;
  std::vector<std::string> tensors;  // That differ.
};

struct CompactOptions {
  bool repairs = false;  // It first downloads every span, to find those that are damaged.
  // It adds an anchor somewhat before the publisher would, which then has none to upload.
  bool adds_anchors = false;
};

struct Compaction {
  ManifestPtr head;
  Compacted spans;
  std::uint64_t anchor_bytes = 0;
  std::exception_ptr anchor_damage;  // Why an anchor that was due could not be built.
};

// What Stream does, with the details that the command shows. Calls throw NotFoundError while there
// is no stream, unless they say otherwise. One thread at a time may call.
class StreamAdmin {
 public:
  explicit StreamAdmin(std::shared_ptr<Store> store, StreamOptions options = {});

  // Null while there is no stream.
  ManifestPtr newest(const CallOptions& call = {});
  std::shared_ptr<const Schema> schema(const Manifest& version, const CallOptions& call = {});
  // The `last` ones or all, oldest first, without any that is lost or damaged. Empty while there is
  // no stream.
  std::vector<ManifestPtr> manifests(std::optional<std::uint64_t> last = {},
                                     const CallOptions& call = {});
  // The same, but it asks the store more, and throws while there is no stream.
  std::vector<VersionRecord> versions(std::optional<std::uint64_t> last = {},
                                      const CallOptions& call = {});
  // The newest that matches, or null.
  ManifestPtr find(const std::function<bool(const Manifest&)>& matches,
                   const CallOptions& call = {});

  VersionComparison compare(Source& weights, const CompareOptions& options);
  AuditFindings verify(const CallOptions& call = {});
  // For the newest version unless another is given.
  AddedAnchor anchor(std::optional<std::uint64_t> version, const CallOptions& call = {});
  Collected gc(std::uint64_t keep, const CallOptions& call = {});
  Compaction compact(CompactOptions options = {}, const CallOptions& call = {});
  // Returns once `seen` is no longer the newest version.
  void await_newer(const Manifest& seen, const Deadline& deadline);

 private:
  [[nodiscard]] GroupCall start(const CallOptions& call) const;
  // Visits the `last` ones up to the head, newest first, until `visit` returns true.
  void walk_back(const Manifest& head, std::uint64_t last,
                 const std::function<bool(const ManifestPtr&)>& visit, const Deadline& deadline);
  ManifestPtr require_version(std::optional<std::uint64_t> version, const Deadline& deadline);
  std::uint64_t oldest_rebuildable(const Manifest& head, const Deadline& deadline);

  StreamOptions options_;
  StreamClient client_;
  StreamReader& reader_ = client_.reader();
  Compactor compactor_;
};

}  // namespace sparsesync
