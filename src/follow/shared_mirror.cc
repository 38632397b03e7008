#include "follow/shared_mirror.h"

#include "base/fail.h"

namespace sparsesync {

SharedMirror::SharedMirror(const std::shared_ptr<Store>& store, const fs::path& folder,
                           MirrorSyncOptions options)
    : folder_(fs::absolute(folder)), sync_(store, folder, std::move(options)) {
  if (!is_utf8(folder_)) fail<std::invalid_argument>("the mirror's path must be UTF-8");
}

SharedMirror::Hold SharedMirror::hold(std::uint64_t version, const std::string& digest,
                                      const Deadline& deadline) {
  is_in_use_ = true;
  const CallLock call(call_mutex_, deadline);
  std::unique_lock lock(mutex_);
  const auto is_free = [&] { return holders_ == 0 || held_.manifest->digest == digest; };
  wait_until(freed_, lock, is_free, deadline, "waiting for other servers to reload the mirror");
  if (holders_ == 0) {
    HeldMirror pulled = sync_.pull(version, deadline);
    if (pulled.manifest->digest != digest)
      fail<StoreError>("the store has another version {} by now.", version);
    held_ = std::move(pulled);
  }
  ++holders_;
  return {held_.manifest.get(), [this](const Manifest*) {
            const std::lock_guard guard(mutex_);
            if (--holders_ == 0) held_.lock.reset();
            freed_.notify_all();
          }};
}

void SharedMirror::await_newer(const ManifestPtr& handled, const Deadline& deadline) {
  const CallLock call(call_mutex_, deadline);
  sync_.await_newer(handled, deadline);
}

}  // namespace sparsesync
