#include "maintain/stream_admin.h"

#include "base/fail.h"
#include "base/folder.h"
#include "maintain/anchors.h"
#include "maintain/span_list.h"
#include "model/casts.h"
#include "stream/await.h"
#include "stream/retry.h"

namespace sparsesync {

StreamAdmin::StreamAdmin(std::shared_ptr<Store> store, StreamOptions options)
    : options_(std::move(options)),
      client_(std::move(store), open_base(options_.base), options_.cache_dir),
      compactor_(client_, options_.cache_dir.value_or(default_temporary_folder())) {}

GroupCall StreamAdmin::start(const CallOptions& call) const {
  return {options_.threads, Deadline(call, options_.runtime)};
}

ManifestPtr StreamAdmin::newest(const CallOptions& call) {
  ManifestPtr head = reader_.head(Deadline(call, options_.runtime));
  if (head) reader_.keep_only(head->version);
  return head;
}

std::shared_ptr<const Schema> StreamAdmin::schema(const Manifest& version,
                                                  const CallOptions& call) {
  return reader_.schema(version, Deadline(call, options_.runtime));
}

void StreamAdmin::walk_back(const Manifest& head, std::uint64_t last,
                            const std::function<bool(const ManifestPtr&)>& visit,
                            const Deadline& deadline) {
  constexpr std::uint64_t kReadAtOnce = 64;
  const std::uint64_t count = std::min(last, head.version + 1);
  for (std::uint64_t back = 0; back < count; ++back) {
    const std::uint64_t version = head.version - back;
    if (back % kReadAtOnce == 0) {
      reader_.read_ahead(version + 1 - std::min(kReadAtOnce, count - back), version,
                         {.tables = false}, deadline);
    }
    ManifestPtr manifest;
    catch_damage([&] { manifest = reader_.manifest(version, deadline); });
    if (manifest && visit(manifest)) break;
  }
  reader_.keep_only(head.version);
}

std::vector<ManifestPtr> StreamAdmin::manifests(std::optional<std::uint64_t> last,
                                                const CallOptions& call) {
  const Deadline deadline(call, options_.runtime);
  std::vector<ManifestPtr> all;
  const auto keep = [&](const ManifestPtr& manifest) {
    all.push_back(manifest);
    return false;
  };
  if (const ManifestPtr head = reader_.head(deadline))
    walk_back(*head, last.value_or(UINT64_MAX), keep, deadline);
  std::ranges::reverse(all);
  return all;
}

ManifestPtr StreamAdmin::find(const std::function<bool(const Manifest&)>& matches,
                              const CallOptions& call) {
  const Deadline deadline(call, options_.runtime);
  ManifestPtr found;
  const auto take = [&](const ManifestPtr& manifest) {
    if (matches(*manifest)) found = manifest;
    return found != nullptr;
  };
  if (const ManifestPtr head = reader_.head(deadline)) walk_back(*head, UINT64_MAX, take, deadline);
  return found;
}

std::vector<VersionRecord> StreamAdmin::versions(std::optional<std::uint64_t> last,
                                                 const CallOptions& call) {
  const Deadline deadline(call, options_.runtime);
  std::vector<ManifestPtr> found = manifests(last, call);
  if (found.empty()) found = {reader_.require_head(deadline)};
  std::vector<VersionRecord> records;
  for (const ManifestPtr& manifest : found) {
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

AuditFindings StreamAdmin::verify(const CallOptions& call) {
  GroupCall context = start(call);
  return audit_stream(client_, options_.cache_dir, context);
}

ManifestPtr StreamAdmin::require_version(std::optional<std::uint64_t> version,
                                         const Deadline& deadline) {
  const std::uint64_t newest = reader_.require_head(deadline)->version;
  if (version > newest)
    fail<NotFoundError>("there is no version {}: the newest is {}.", *version, newest);
  return reader_.manifest(version.value_or(newest), deadline);
}

VersionComparison StreamAdmin::compare(Source& weights, const CompareOptions& options) {
  require_cast_dtype(options.dtype);
  GroupCall context = start(options.call);
  const ManifestPtr manifest = require_version(options.version, context.deadline);
  if (!reader_.is_retained(*manifest, context.deadline)) {
    fail<NotFoundError>(
        "version {} has been removed. Name one that 'sparsesync log' still shows as stored.",
        manifest->version);
  }
  const std::shared_ptr<const Schema> schema = reader_.schema(*manifest, context.deadline);
  const TensorDigests wanted = reader_.table(*manifest, manifest->data, context.deadline)->digests;
  choose_names(weights, *schema);
  const ModelDigests found =
      digest_weights(weights, context, choose_dtypes(options.dtype, facts_of(weights)));

  std::set<std::string> names;
  for (const TensorSpec& tensor : found.schema.tensors()) names.insert(tensor.name);
  // The other side may leave out either name of a tie.
  for (const ShardInfo& shard : weights.shards()) {
    if (!shard.tied_to) continue;
    const std::string first = checkpoint_name(weights.shards()[*shard.tied_to].name);
    const std::string second = checkpoint_name(shard.name);
    if (schema->find(first)) names.erase(second);
    if (schema->find(second)) names.erase(first);
  }
  for (std::size_t tensor = 0; tensor < schema->size(); ++tensor) {
    const TensorSpec& spec = (*schema)[tensor];
    const std::optional<std::size_t> own = found.schema.find(spec.name);
    names.insert(spec.name);
    if (own && found.schema[*own] == spec && found.digests[*own] == wanted[tensor])
      names.erase(spec.name);
  }
  return {manifest->version, {names.begin(), names.end()}};
}

AddedAnchor StreamAdmin::anchor(std::optional<std::uint64_t> version, const CallOptions& call) {
  GroupCall context = start(call);
  const ManifestPtr manifest = require_version(version, context.deadline);
  return {manifest->version, ensure_anchor(client_, manifest, context)};
}

Collected StreamAdmin::gc(std::uint64_t keep, const CallOptions& call) {
  GroupCall context = start(call);
  return collect_exactly(client_, keep, context);
}

std::uint64_t StreamAdmin::oldest_rebuildable(const Manifest& head, const Deadline& deadline) {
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

Compaction StreamAdmin::compact(CompactOptions options, const CallOptions& call) {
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

void StreamAdmin::await_newer(const Manifest& seen, const Deadline& deadline) {
  for (ManifestPtr head = reader_.head(deadline); head && head->checksum == seen.checksum;
       head = reader_.head(deadline)) {
    await_version(reader_.store(), seen.version + 1, Seconds::max(), deadline);
  }
}

}  // namespace sparsesync
