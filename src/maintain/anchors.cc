#include "maintain/anchors.h"

#include "base/fail.h"
#include "format/keys.h"
#include "stream/objects.h"
#include "stream/retry.h"
#include "stream/upload.h"

namespace sparsesync {
namespace {

std::optional<DataRef> recorded_anchor(StreamReader& reader, const Manifest& manifest,
                                       const Deadline& deadline) {
  try {
    return reader.side_anchor(manifest, deadline);
  } catch (const CorruptError&) {
    return std::nullopt;
  }
}

void read_back(StreamReader& reader, const Manifest& manifest, const DataRef& anchor,
               const Deadline& deadline) {
  const std::shared_ptr<const Table> table = reader.table(manifest, anchor, deadline);
  const std::vector<std::string> names = keys::buckets(anchor.attempt, *table);
  for (std::size_t i = 0; i < names.size(); ++i) {
    parse_bucket(reader.get(names[i], {0, table->buckets[i].bytes}, deadline), table->buckets[i],
                 *reader.schema(manifest, deadline), describe_object(reader.store(), names[i]));
  }
}

// False if a sound record of another attempt stands.
bool record_anchor(StreamReader& reader, const Manifest& manifest, const DataRef& data,
                   const AnchorOptions& options, const Deadline& deadline) {
  const std::string key = keys::numbered(keys::kAnchors, manifest.version);
  const Buffer record = make_record(AnchorRecord{manifest.stream, data, options.reads_back});
  if (reader.store().create(key, record, deadline.for_waiting())) return true;
  if (!options.replaces_damaged) {
    const std::optional<DataRef> standing = with_retries(deadline, [&](bool) {
      if (!reader.get_record(key, deadline)) fail<StoreError>("{} cannot be read yet.", key);
      return reader.side_anchor(manifest, deadline);
    });
    if (standing) return standing->attempt == data.attempt;
  }
  reader.store().put(key, record, deadline.for_waiting());
  return true;
}

}  // namespace

bool is_sound(StreamClient& client, const Manifest& manifest, const DataRef& anchor,
              const Deadline& deadline) {
  return !catch_damage([&] {
    with_retries(deadline,
                 [&](bool) { return download(client.fetcher(), manifest, anchor, {}, deadline); });
  });
}

// BF16 compresses to about 70%. The fixed part keeps a tiny model from getting one every version.
std::uint64_t expected_anchor_bytes(const Schema& schema) {
  return schema.dense_bytes() / 10 * 7 + 16 * limits::kKiB;
}

bool is_anchor_due(StreamReader& reader, const Manifest& tip, const Index& index,
                   const Deadline& deadline, double share) {
  const auto anchor_bytes = static_cast<std::uint64_t>(
      share * static_cast<double>(expected_anchor_bytes(*reader.schema(tip, deadline))));
  if (tip.replay_bytes <= anchor_bytes) return false;
  for (auto version = index.anchors.rbegin(); version != index.anchors.rend(); ++version) {
    if (*version <= tip.root || *version > tip.version) continue;
    ManifestPtr anchored;
    catch_damage([&] { anchored = reader.manifest(*version, deadline); });
    if (!anchored || !recorded_anchor(reader, *anchored, deadline)) continue;
    return tip.replay_bytes - anchored->replay_bytes > anchor_bytes;
  }
  return true;
}

std::uint64_t write_anchor(StreamReader& reader, const Manifest& manifest,
                           const DigestedWeights& weights, const AnchorOptions& options,
                           GroupCall& call) {
  if (to_hex(weights.digest()) != manifest.digest) {
    fail<CorruptError>("the weights for an anchor of version {} are another version's.",
                       manifest.version);
  }
  const std::uint64_t id = call.ranks.broadcast(call.deadline.runtime().random());
  Upload upload(reader.store(), {manifest.version, true, id}, call.deadline, call.ranks.rank());
  const EncodeResult encoded = encode_into(upload, weights, nullptr, options.upload, call);
  await_every_rank(upload, call);
  if (!call.ranks.leads()) return 0;
  const DataRef data = upload.finish(encoded.table, call.deadline);
  if (options.reads_back) read_back(reader, manifest, data, call.deadline);
  upload.set_kept(true);
  if (!record_anchor(reader, manifest, data, options, call.deadline)) {
    upload.set_kept(false);
    return 0;
  }
  // Retention may have passed this version meanwhile, and taken some of the buckets. It is left to
  // remove the rest too: if the store only lags, retention may be relying on this anchor by now.
  if (!reader.is_retained(manifest, call.deadline)) {
    fail<NotFoundError>("retention removed version {} while its anchor was written. Try again.",
                        manifest.version);
  }
  return data.bytes;
}

std::shared_ptr<const Cuts> cuts_for_anchor(StreamReader& reader, const Manifest& manifest,
                                            const Deadline& deadline) {
  std::shared_ptr<const CutSums> sums;
  catch_damage([&] { sums = reader.cut_sums(manifest, deadline); });
  return sums ? sums->cuts : nullptr;
}

std::uint64_t ensure_anchor(StreamClient& client, const ManifestPtr& manifest, GroupCall& call,
                            bool reads_back) {
  StreamReader& reader = client.reader();
  const Deadline& deadline = call.deadline;
  if (manifest->kind == VersionKind::kAnchor &&
      is_sound(client, *manifest, manifest->data, deadline)) {
    return 0;
  }
  AnchorOptions options{.reads_back = reads_back};
  try {
    const std::optional<DataRef> side =
        with_retries(deadline, [&](bool) { return reader.side_anchor(*manifest, deadline); });
    if (side && is_sound(client, *manifest, *side, deadline)) return 0;
    options.replaces_damaged = side.has_value();
  } catch (const CorruptError&) {
    options.replaces_damaged = true;
  }
  const DigestedWeights weights =
      result_of(with_retries(deadline, [&](bool) { return client.fetch_all(manifest, call); }));
  options.upload.cuts = cuts_for_anchor(reader, *manifest, deadline);
  const std::uint64_t bytes = write_anchor(reader, *manifest, weights, options, call);
  write_index(reader.store(), reader.require_head(deadline)->version, deadline);
  return bytes;
}

}  // namespace sparsesync
