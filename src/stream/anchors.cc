#include "stream/anchors.h"

#include "base/fail.h"
#include "delta/encoder.h"
#include "delta/twins.h"
#include "stream/keys.h"
#include "stream/retry.h"
#include "stream/upload.h"

namespace sparsesync {
namespace {

std::optional<PayloadRef> recorded_anchor(StreamReader& reader, const Manifest& manifest,
                                          const Deadline& deadline) {
  try {
    return reader.side_anchor(manifest, deadline);
  } catch (const CorruptError&) {
    return std::nullopt;
  }
}

// False if a sound record of another attempt stands.
bool record_anchor(StreamReader& reader, const Manifest& manifest, const PayloadRef& payload,
                   bool replaces_damaged, const Deadline& deadline) {
  const std::string key = keys::numbered(keys::kAnchors, manifest.version);
  const Buffer record = make_record(AnchorRecord{manifest.stream, payload});
  if (reader.store().create(key, record, deadline.for_waiting())) return true;
  if (!replaces_damaged) {
    const std::optional<PayloadRef> standing = with_retries(deadline, [&](bool) {
      if (!reader.get_record(key, deadline)) fail<StoreError>("{} cannot be read yet.", key);
      return reader.side_anchor(manifest, deadline);
    });
    if (standing) return standing->attempt == payload.attempt;
  }
  reader.store().put(key, record, deadline.for_waiting());
  return true;
}

}  // namespace

bool is_sound(Courier& courier, const Manifest& manifest, const PayloadRef& anchor,
              const Deadline& deadline) {
  return !catch_damage([&] {
    with_retries(deadline,
                 [&](bool) { return download(courier.fetcher(), manifest, anchor, {}, deadline); });
  });
}

// BF16 compresses to about 70%. The fixed part keeps a tiny model from getting one every version.
std::uint64_t expected_anchor_bytes(const Schema& schema) {
  return schema.dense_bytes() / 10 * 7 + 16 * limits::kKiB;
}

bool is_anchor_due(StreamReader& reader, const Manifest& tip, const Index& index,
                   const Deadline& deadline) {
  const std::uint64_t anchor_bytes = expected_anchor_bytes(*reader.schema(tip, deadline));
  if (tip.replay_bytes <= anchor_bytes) return false;
  for (auto version = index.anchors.rbegin(); version != index.anchors.rend(); ++version) {
    if (*version <= tip.root || *version > tip.version) continue;
    const ManifestPtr anchored = reader.manifest(*version, deadline);
    if (!recorded_anchor(reader, *anchored, deadline)) continue;
    return tip.replay_bytes - anchored->replay_bytes > anchor_bytes;
  }
  return true;
}

std::uint64_t write_anchor(StreamReader& reader, const Manifest& manifest, Source& weights,
                           const AnchorOptions& options, Work& work) {
  const std::shared_ptr<const Schema> schema = reader.schema(manifest, work.deadline);
  const TensorDigests digests = reader.table(manifest, manifest.payload, work.deadline)->digests;
  const std::uint64_t id = work.team.leaders(work.deadline.runtime().random(), work.deadline);
  Upload upload(reader.store(), {manifest.version, true, id}, work.deadline, work.team.rank());
  const Encoded encoded =
      encode(weights,
             {.expected = {schema.get()},
              .twins = options.twins ? *options.twins
                                     : find_equal_twins(Layout(weights, *schema), digests, work),
              .bucket_bytes = options.bucket_bytes},
             upload.sink(work.deadline), work);
  require_digests(*schema, digests, encoded.table.digests);
  upload.await_ranks(work);
  if (!work.team.leads()) return 0;
  const PayloadRef payload = upload.finish(encoded.table, work.deadline);
  upload.set_kept(true);
  if (!record_anchor(reader, manifest, payload, options.replaces_damaged, work.deadline)) {
    upload.set_kept(false);
    return 0;
  }
  // Retention may have passed this version meanwhile, and taken some of the buckets. It is left to
  // remove the rest too: if the store only lags, retention may be relying on this anchor by now.
  if (!reader.is_retained(manifest, work.deadline)) {
    fail<NotFoundError>("retention removed version {} while its anchor was written. Try again.",
                        manifest.version);
  }
  return payload.bytes;
}

std::uint64_t ensure_anchor(Courier& courier, const ManifestPtr& manifest, Work& work) {
  StreamReader& reader = courier.reader();
  const Deadline& deadline = work.deadline;
  if (manifest->kind == VersionKind::kAnchor &&
      is_sound(courier, *manifest, manifest->payload, deadline)) {
    return 0;
  }
  AnchorOptions options;
  try {
    const std::optional<PayloadRef> side =
        with_retries(deadline, [&](bool) { return reader.side_anchor(*manifest, deadline); });
    if (side && is_sound(courier, *manifest, *side, deadline)) return 0;
    options.replaces_damaged = side.has_value();
  } catch (const CorruptError&) {
    options.replaces_damaged = true;
  }
  ChainSource weights(
      with_retries(deadline, [&](bool) { return courier.fetch_all(manifest, work); }));
  const std::uint64_t bytes = write_anchor(reader, *manifest, weights, options, work);
  write_index(reader.store(), reader.require_head(deadline)->version, deadline);
  return bytes;
}

}  // namespace sparsesync
