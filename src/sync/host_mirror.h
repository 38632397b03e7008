#pragma once

#include "sparsesync/subscriber.h"
#include "sync/puller.h"

namespace sparsesync {

// The mirror that a host's ranks share, in their cache_dir. Whichever comes first decodes a version
// into it, and each then reads its own blocks from it. Nothing is made before the first visit.
// Without a cache_dir it is private, and ends with this object.
class HostMirror {
 public:
  HostMirror(std::shared_ptr<Store> store, const SubscriberOptions& options);
  ~HostMirror() { discard_if_private(); }
  HostMirror(const HostMirror&) = delete;
  HostMirror& operator=(const HostMirror&) = delete;

  // Returns the bytes that this rank downloaded.
  std::uint64_t visit(const Manifest& version, Puller::Trust trust, const Deadline& deadline,
                      const StageOptions::VisitCopy& visit);
  Mirror& lock_at(const Manifest& version) { return puller_.lock_at(version); }
  // Only for as long as it is locked or visited.
  [[nodiscard]] std::shared_ptr<const Source> open() const { return open_checkpoint(folder_); }
  void discard_if_private() const;

 private:
  std::optional<pid_t> owner_;  // Of a private one. A forked child leaves it alone.
  fs::path folder_;
  Puller puller_;
};

}  // namespace sparsesync
