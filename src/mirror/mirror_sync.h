#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <set>

#include "delta/position.h"
#include "mirror/mirror_folder.h"
#include "sparsesync/subscriber.h"
#include "stream/bucket_prefetcher.h"
#include "stream/client.h"

namespace sparsesync {

struct MirrorSyncOptions {
  std::optional<fs::path> base;
  std::optional<std::uint64_t> patch_bytes;
  int threads = 1;
  bool is_private = false;  // Only this user may read the folder, and it is removed at the end.
};

struct Pulled {
  ManifestPtr manifest;
  bool has_written = false;  // False if the mirror was right already.
  bool has_changed_stream = false;
  std::vector<std::string> restored_files;  // Side files that something had changed or removed.
  UpdateInfo info;

  [[nodiscard]] bool has_repaired_weights() const {
    return info.kind == UpdateKind::kRepair &&
           (restored_files.empty() || !info.repaired_tensors.empty());
  }
};

// A mirror that no process changes for as long as this lives, which must end before the next pull.
struct HeldMirror : Pulled {
  MirrorLock lock;
};

// Keeps a mirror at a version of a stream. Any number of processes may share the mirror. Nothing is
// made before the first pull.
class MirrorSync {
 public:
  // A caller that checks what it reads may take the mirror's word for what it holds.
  enum class Trust : std::uint8_t { kNone, kClaim };

  MirrorSync(std::shared_ptr<Store> store, fs::path folder, MirrorSyncOptions options);
  ~MirrorSync() { discard_if_private(); }
  MirrorSync(const MirrorSync&) = delete;
  MirrorSync& operator=(const MirrorSync&) = delete;

  // Brings the mirror to the version, or to the newest, and verifies it. A version that is still to
  // come is waited for.
  HeldMirror pull(std::optional<std::uint64_t> version, const Deadline& deadline);
  // The same for a version that the caller has read. Its number alone may be another's by now.
  HeldMirror pull_exactly(const ManifestPtr& version, const Deadline& deadline,
                          Trust trust = Trust::kNone);
  // Until the next pull has ended, the side files as they are now do not count as damage. The
  // mirror must be held. It accepts nothing if one of them cannot be read.
  void accept_side_files();
  // Whether it still has the weights of the version that it was pulled to, and accepted side files.
  // That needs no store.
  enum class Condition : std::uint8_t { kIntact, kDamaged, kMovedByOthers, kBeingWritten };
  Condition inspect(const Manifest& manifest, const Deadline& deadline);
  // Comes after pull(). Holds the mirror again, or throws ConflictError if it has moved on.
  MirrorLock hold_at(const Manifest& manifest);
  // Its weights, which may be read only while it is held.
  [[nodiscard]] std::shared_ptr<const LocalCopy> open(std::shared_ptr<const Schema> schema) const;
  void discard_if_private() const;

  // Whether the stream has moved on from `handled`, which may be null. It waits for up to a second,
  // and throws NotFoundError while there is no stream.
  bool await_newer(const ManifestPtr& handled, const Deadline& deadline);

 private:
  HeldMirror pull_found(const std::function<ManifestPtr()>& find, bool takes_newer, Trust trust,
                        const Deadline& deadline);
  void lock_at_version(Pulled& pulled, bool takes_newer, bool is_retry, Trust trust,
                       CallContext& context);
  bool verify(const Manifest& manifest, CallContext& context);
  [[nodiscard]] bool has_accepted_side_files(const MirrorFolder& folder) const;
  bool has_weights_of(const Manifest& manifest, CallContext& context);
  void update(Pulled& pulled, const std::optional<Claim>& from, bool is_retry,
              CallContext& context);
  std::vector<std::string> altered_files(const Claim& from, const Manifest& target,
                                         const SideFiles& files, const Deadline& deadline);
  bool patch(Pulled& pulled, const FileStyle& style, bool is_retry, CallContext& context);
  void adopt(CallContext& context);
  std::optional<Position> claimed(const Manifest& target, const Deadline& deadline);
  MirrorFiles files_of(const Manifest& manifest, const Deadline& deadline);

  fs::path folder_;
  MirrorSyncOptions options_;
  pid_t process_;  // A forked child leaves a private mirror alone.
  StreamClient client_;
  std::unique_ptr<MirrorFolder>
      mirror_;  // Made once there is a stream, so a typo leaves no folder.
  std::optional<BucketPrefetcher> prefetcher_;
  std::set<std::uint64_t> accepted_side_files_;  // Their hashes.
  bool has_pulled_ = false;
};

}  // namespace sparsesync
