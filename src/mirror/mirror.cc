#include "sparsesync/mirror.h"

#include "base/waiting.h"
#include "mirror/mirror_sync.h"
#include "stream/await.h"

namespace sparsesync {

class Mirror::Impl {
 public:
  Impl(std::shared_ptr<Store> store, const fs::path& path, const MirrorOptions& options)
      : folder(fs::absolute(path)),
        reader_(store),
        sync_(std::move(store), folder, {.base = options.base, .threads = options.threads}) {}

  std::optional<UpdateInfo> sync(const SyncOptions& options) {
    if (!(options.wait >= Seconds(0))) fail<std::invalid_argument>("wait must be zero or more");
    const Deadline deadline(options.call);
    const CallLock lock(mutex_, deadline);
    if (options.wait > Seconds(0) && !await_target(options, deadline)) return std::nullopt;
    const HeldMirror held = sync_.pull(options.version, deadline);
    const ManifestPtr before = std::exchange(returned_, held.manifest);
    if (!held.has_written && before && before->checksum == held.manifest->checksum)
      return std::nullopt;
    return held.info;
  }

  const fs::path folder;

 private:
  // Waits for news. Returns whether there is a version to pull, even if it is an old one.
  bool await_target(const SyncOptions& options, const Deadline& deadline) {
    const Seconds end = deadline.runtime().now() + options.wait;
    while (true) {
      const ManifestPtr head =
          with_retries(deadline, end, [&](bool) { return look_for_head(reader_, deadline); });
      if (head) reader_.keep_only(head->version);
      const bool exists = head && options.version <= head->version;
      const bool is_news =
          exists && (options.version || !returned_ || returned_->checksum != head->checksum);
      const Seconds left = end - deadline.runtime().now();
      if (is_news || left <= Seconds(0)) return exists;
      await_version(reader_.store(), options.version.value_or(head ? head->version + 1 : 0), left,
                    deadline);
    }
  }

  CallMutex mutex_;
  StreamReader reader_;
  MirrorSync sync_;
  ManifestPtr returned_;
};

Mirror::Mirror(std::shared_ptr<Store> store, const fs::path& folder, const MirrorOptions& options) {
  require_thread_count(options.threads);
  if (folder.empty()) fail<std::invalid_argument>("the mirror's path is empty");
  impl_ = std::make_shared<Impl>(std::move(store), folder, options);
}

std::optional<UpdateInfo> Mirror::sync(const SyncOptions& options) {
  return impl_->sync(options);
}

std::optional<std::uint64_t> Mirror::version() const {
  const std::optional<Claim> claim = MirrorFolder::recorded_claim(impl_->folder);
  return claim ? std::optional(claim->version) : std::nullopt;
}

}  // namespace sparsesync
