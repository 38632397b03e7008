#include "maintain/stream.h"

#include "base/fail.h"
#include "maintain/anchors.h"

namespace sparsesync {

Stream::Stream(std::shared_ptr<Store> store, StreamOptions options)
    : options_(std::move(options)),
      client_(std::move(store), open_base(options_.base), options_.cache_dir) {}

GroupCall Stream::start(const CallOptions& call) const {
  return {options_.threads, Deadline(call, options_.runtime)};
}

ManifestPtr Stream::newest(const CallOptions& call) {
  ManifestPtr head = reader_.head(Deadline(call, options_.runtime));
  if (head) reader_.keep_only(head->version);
  return head;
}

std::shared_ptr<const Schema> Stream::schema(const Manifest& version, const CallOptions& call) {
  return reader_.schema(version, Deadline(call, options_.runtime));
}

std::vector<ManifestPtr> Stream::read_manifests(const Deadline& deadline) {
  constexpr std::uint64_t kReadAtOnce = 64;
  const std::uint64_t newest = reader_.require_head(deadline)->version;
  std::vector<ManifestPtr> all;
  for (std::uint64_t version = 0; version <= newest; ++version) {
    if (version % kReadAtOnce == 0)
      reader_.read_ahead(version, std::min(version + kReadAtOnce - 1, newest), {.tables = false},
                         deadline);
    catch_damage([&] { all.push_back(reader_.manifest(version, deadline)); });
  }
  reader_.keep_only(newest);
  return all;
}

std::vector<ManifestPtr> Stream::manifests(const CallOptions& call) {
  return read_manifests(Deadline(call, options_.runtime));
}

std::vector<VersionRecord> Stream::versions(const CallOptions& call) {
  const Deadline deadline(call, options_.runtime);
  std::vector<VersionRecord> records;
  for (const ManifestPtr& manifest : read_manifests(deadline)) {
    const bool is_retained = reader_.is_retained(*manifest, deadline);
    bool has_anchor = false;
    catch_damage([&] { has_anchor = is_retained && reader_.side_anchor(*manifest, deadline); });
    records.push_back({manifest, is_retained, has_anchor});
  }
  return records;
}

Audit Stream::verify(const CallOptions& call) {
  GroupCall context = start(call);
  return audit_stream(client_, options_.cache_dir, context);
}

AddedAnchor Stream::anchor(std::optional<std::uint64_t> version, const CallOptions& call) {
  GroupCall context = start(call);
  const std::uint64_t newest = reader_.require_head(context.deadline)->version;
  if (version > newest)
    fail<NotFoundError>("there is no version {}: the newest is {}.", *version, newest);
  const ManifestPtr manifest = reader_.manifest(version.value_or(newest), context.deadline);
  return {manifest->version, ensure_anchor(client_, manifest, context)};
}

Collected Stream::gc(std::uint64_t keep, const CallOptions& call) {
  GroupCall context = start(call);
  return collect_exactly(client_, keep, context);
}

}  // namespace sparsesync
