#include "sparsesync/stream.h"

#include "base/json.h"
#include "base/waiting.h"
#include "maintain/stream_admin.h"

namespace sparsesync {
namespace {

std::optional<VersionInfo> info_of(const ManifestPtr& manifest) {
  if (!manifest) return std::nullopt;
  return VersionInfo{manifest->version, manifest->time, manifest->metadata, manifest->digest,
                     manifest->data.bytes};
}

}  // namespace

class Stream::Impl {
 public:
  Impl(std::shared_ptr<Store> store, StreamOptions options)
      : runtime_(options.runtime), admin_(std::move(store), std::move(options)) {}

  template <typename Act>
  auto run(const CallOptions& call, Act act) {
    const CallLock lock(mutex_, Deadline(call, runtime_));
    return act(admin_);
  }

 private:
  std::shared_ptr<Runtime> runtime_;
  CallMutex mutex_;
  StreamAdmin admin_;
};

Stream::Stream(std::shared_ptr<Store> store, StreamOptions options) {
  require_thread_count(options.threads);
  impl_ = std::make_shared<Impl>(std::move(store), std::move(options));
}

std::optional<VersionInfo> Stream::newest(const CallOptions& call) {
  return info_of(impl_->run(call, [&](StreamAdmin& admin) { return admin.newest(call); }));
}

std::vector<VersionInfo> Stream::versions(std::optional<std::uint64_t> last,
                                          const CallOptions& call) {
  std::vector<VersionInfo> all;
  for (const ManifestPtr& manifest :
       impl_->run(call, [&](StreamAdmin& admin) { return admin.manifests(last, call); }))
    all.push_back(info_of(manifest).value());
  return all;
}

std::optional<VersionInfo> Stream::find(const std::string& metadata, const CallOptions& call) {
  require_valid_metadata(metadata);
  const Json wanted = Json::parse(metadata);
  const auto matches = [&](const Manifest& manifest) {
    const Json found = Json::parse(manifest.metadata);
    Json joined = found;
    joined.update(wanted);
    return joined == found;
  };
  return info_of(impl_->run(call, [&](StreamAdmin& admin) { return admin.find(matches, call); }));
}

std::vector<std::string> Stream::compare(Source& weights, const CompareOptions& options) {
  return impl_->run(options.call,
                    [&](StreamAdmin& admin) { return admin.compare(weights, options).tensors; });
}

Audit Stream::verify(const CallOptions& call) {
  const AuditFindings found =
      impl_->run(call, [&](StreamAdmin& admin) { return admin.verify(call); });
  found.require_sound();
  return static_cast<const Audit&>(found);
}

std::uint64_t Stream::anchor(std::optional<std::uint64_t> version, const CallOptions& call) {
  return impl_->run(call, [&](StreamAdmin& admin) { return admin.anchor(version, call).bytes; });
}

std::uint64_t Stream::compact(const CallOptions& call) {
  const Compacted spans =
      impl_->run(call, [&](StreamAdmin& admin) { return admin.compact({}, call).spans; });
  if (spans.damage) std::rethrow_exception(spans.damage);
  return spans.added_bytes;
}

std::uint64_t Stream::gc(std::uint64_t keep, const CallOptions& call) {
  if (keep == 0) fail<std::invalid_argument>("keep must be at least 1");
  return impl_->run(call, [&](StreamAdmin& admin) { return admin.gc(keep, call).bytes; });
}

}  // namespace sparsesync
