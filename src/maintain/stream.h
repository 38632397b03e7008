#pragma once

#include "maintain/audit.h"
#include "maintain/compactor.h"
#include "maintain/retention.h"

namespace sparsesync {

struct StreamOptions {
  std::optional<fs::path> base;
  std::optional<fs::path> cache_dir;  // For temporary files of the model's size.
  int threads = 1;
  std::shared_ptr<Runtime> runtime = system_runtime();
};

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

// A stream as its operator sees it. Calls throw NotFoundError while there is none, except for the
// first. One thread at a time may call.
class Stream {
 public:
  explicit Stream(std::shared_ptr<Store> store, StreamOptions options = {});

  // Null while there is no stream.
  ManifestPtr newest(const CallOptions& call = {});
  std::shared_ptr<const Schema> schema(const Manifest& version, const CallOptions& call = {});
  // Both are oldest first, and leave out a manifest that is lost or damaged. The second asks the
  // store more.
  std::vector<ManifestPtr> manifests(const CallOptions& call = {});
  std::vector<VersionRecord> versions(const CallOptions& call = {});

  Audit verify(const CallOptions& call = {});
  // For the newest version unless another is given.
  AddedAnchor anchor(std::optional<std::uint64_t> version, const CallOptions& call = {});
  Collected gc(std::uint64_t keep, const CallOptions& call = {});
  Compaction compact(CompactOptions options = {}, const CallOptions& call = {});
  // Returns once `seen` is no longer the newest version.
  void await_newer(const Manifest& seen, const Deadline& deadline);

 private:
  [[nodiscard]] GroupCall start(const CallOptions& call) const;
  std::vector<ManifestPtr> read_manifests(const Deadline& deadline);
  std::uint64_t oldest_rebuildable(const Manifest& head, const Deadline& deadline);

  StreamOptions options_;
  StreamClient client_;
  StreamReader& reader_ = client_.reader();
  Compactor compactor_;
};

}  // namespace sparsesync
