#include "sync/host_mirror.h"

#include <unistd.h>

#include "base/hash.h"

namespace sparsesync {
namespace {

fs::path mirror_folder(const Store& store, const SubscriberOptions& options) {
  if (options.cache_dir)
    return *options.cache_dir / ("mirror-" + to_hex(hash64(bytes_of(store.name()))));
  return fs::absolute(default_temporary_folder()) /
         ("sparsesync-mirror-" + to_hex(system_runtime()->random()));
}

}  // namespace

HostMirror::HostMirror(std::shared_ptr<Store> store, const SubscriberOptions& options)
    : owner_(options.cache_dir ? std::nullopt : std::optional(::getpid())),
      folder_(mirror_folder(*store, options)),
      puller_(std::move(store), folder_, {options.base, options.patch_bytes, options.threads}) {}

std::uint64_t HostMirror::visit(const Manifest& version, Puller::Trust trust,
                                const Deadline& deadline, const StageOptions::VisitCopy& visit) {
  if (owner_) {
    // Other users see TMPDIR too. If this fails, the pull says why.
    std::error_code ignored;
    fs::create_directory(folder_, ignored);
    fs::permissions(folder_, fs::perms::owner_all, ignored);
  }
  return puller_
      .pull(
          version.version, deadline, [&](const Pulled&) { visit(open()); }, trust)
      .bytes;
}

void HostMirror::discard_if_private() const {
  std::error_code ignored;
  if (owner_ == ::getpid()) fs::remove_all(folder_, ignored);
}

}  // namespace sparsesync
