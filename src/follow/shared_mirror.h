#pragma once

#include <atomic>

#include "base/waiting.h"
#include "mirror/mirror_sync.h"

namespace sparsesync {

// The mirror that a follower's servers reload. Any thread may call.
class SharedMirror {
 public:
  // The mirror stays at its version for as long as one of these lives, which it must outlive.
  using Hold = std::shared_ptr<const Manifest>;

  SharedMirror(const std::shared_ptr<Store>& store, const fs::path& folder,
               MirrorSyncOptions options);

  [[nodiscard]] const std::string& folder() const { return folder_; }
  [[nodiscard]] bool is_in_use() const { return is_in_use_; }

  // Waits for the servers that hold it at another version.
  Hold hold(std::uint64_t version, const std::string& digest, const Deadline& deadline);
  // As MirrorSync::await_newer, which fetches ahead for the next pull.
  void await_newer(const ManifestPtr& handled, const Deadline& deadline);

 private:
  std::string folder_;
  std::atomic<bool> is_in_use_ = false;
  CallMutex call_mutex_;
  MirrorSync sync_;

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable freed_;
  HeldMirror held_;
  int holders_ = 0;
};

}  // namespace sparsesync
