#include "sync/host_mirror.h"

#include "base/hash.h"

namespace sparsesync {

HostMirror::HostMirror(std::shared_ptr<Store> store, const SubscriberOptions& options)
    : folder_(options.cache_dir.value() / ("mirror-" + to_hex(hash64(bytes_of(store->name()))))),
      puller_(std::move(store), folder_, {options.base, options.patch_bytes, options.threads}) {}

std::uint64_t HostMirror::visit(const Manifest& version, bool is_retry, const Deadline& deadline,
                                const StageOptions::VisitCopy& visit) {
  return puller_
      .pull(
          version.version, deadline, [&](const Pulled&) { visit(open_checkpoint(folder_)); },
          is_retry ? Puller::Trust::kNone : Puller::Trust::kClaim)
      .bytes;
}

}  // namespace sparsesync
