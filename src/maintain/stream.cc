#include "maintain/stream.h"

#include "base/fail.h"
#include "base/folder.h"
#include "maintain/anchors.h"
#include "maintain/span_list.h"
#include "stream/await.h"
#include "stream/retry.h"

namespace sparsesync {

Stream::Stream(std::shared_ptr<Store> store, StreamOptions options)
    : options_(std::move(options)),
      client_(std::move(store), open_base(options_.base), options_.cache_dir),
      compactor_(client_, options_.cache_dir.value_or(default_temporary_folder())) {}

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
  for (const DataRef& span : retained_spans(reader_, *records.back().manifest, 0, deadline)) {
    const auto end = std::ranges::lower_bound(
        records, span.attempt.version, {},
        [](const VersionRecord& record) { return record.manifest->version; });
    if (end != records.end() && end->manifest->version == span.attempt.version && end->is_retained)
      end->spans.push_back(span);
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

std::uint64_t Stream::oldest_rebuildable(const Manifest& head, const Deadline& deadline) {
  const std::uint64_t oldest = oldest_retained(reader_, head, deadline);
  bool has_start = oldest > 0 || client_.has_base();
  if (!has_start)
    catch_damage([&] { has_start = reader_.manifest(0, deadline)->kind != VersionKind::kBase; });
  if (has_start) return oldest;
  std::vector<std::uint64_t> anchors = reader_.index(deadline).anchors;
  if (head.root > 0) anchors.push_back(head.root);
  if (anchors.empty()) {
    fail<MismatchError>(
        "no base: {} has no anchor. Pass the checkpoint that it started from as --base.",
        quote(reader_.store().name()));
  }
  return std::ranges::min(anchors);
}

Compaction Stream::compact(CompactOptions options, const CallOptions& call) {
  // The rest of the way leaves time to build it while the trainer goes on.
  constexpr double kEarlyAnchorShare = 0.75;
  GroupCall context = start(call);
  const Deadline& deadline = context.deadline;
  Compaction done{with_retries(deadline, [&](bool) { return reader_.require_head(deadline); })};
  const Manifest& head = *done.head;
  const std::uint64_t oldest = oldest_rebuildable(head, deadline);
  if (options.adds_anchors &&
      is_anchor_due(reader_, head, reader_.index(deadline), deadline, kEarlyAnchorShare)) {
    done.anchor_damage =
        catch_damage([&] { done.anchor_bytes = ensure_anchor(client_, done.head, context, true); });
  }
  const std::uint64_t damaged = options.repairs ? compactor_.remove_damaged(head, deadline) : 0;
  done.spans = compactor_.update(head, oldest, context);
  done.spans.removed += damaged;
  client_.forget_all_but(head.version);
  return done;
}

void Stream::await_newer(const Manifest& seen, const Deadline& deadline) {
  for (ManifestPtr head = reader_.head(deadline); head && head->checksum == seen.checksum;
       head = reader_.head(deadline)) {
    await_version(reader_.store(), seen.version + 1, Seconds::max(), deadline);
  }
}

}  // namespace sparsesync
