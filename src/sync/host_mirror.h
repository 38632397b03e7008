#pragma once

#include "sparsesync/subscriber.h"
#include "sync/puller.h"

namespace sparsesync {

// The mirror that a host's ranks share, in their cache_dir. Whichever comes first decodes a version
// into it, and each then reads its own blocks from it. Nothing is made before the first visit.
class HostMirror {
 public:
  HostMirror(std::shared_ptr<Store> store, const SubscriberOptions& options);

  // Returns the bytes that this rank downloaded. The ranks' digest checks what they read, so the
  // mirror itself is verified only after that has failed.
  std::uint64_t visit(const Manifest& version, bool is_retry, const Deadline& deadline,
                      const StageOptions::VisitCopy& visit);
  Mirror& lock_at(const Manifest& version) { return puller_.lock_at(version); }

 private:
  fs::path folder_;
  Puller puller_;
};

}  // namespace sparsesync
