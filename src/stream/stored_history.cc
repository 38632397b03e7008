#include "stream/stored_history.h"

#include "delta/part_sums.h"

namespace sparsesync {

StoredHistory::StoredHistory(StreamReader& reader, std::shared_ptr<const Schema> schema,
                             const Manifest& target, const TensorDigests* live,
                             const LocalCopy* base, CallContext& context)
    : reader_(reader),
      schema_(std::move(schema)),
      schema_ref_(target.schema),
      live_(live),
      base_(base),
      context_(context) {}

ManifestPtr StoredHistory::manifest(std::uint64_t version) {
  ManifestPtr sound;
  if (lost_manifests_.contains(version)) return sound;
  tolerate(std::nullopt, [&] {
    ManifestPtr found = reader_.manifest(version, context_.deadline);
    if (found->schema != schema_ref_) fail_damaged("a manifest", "a delta changes the shapes");
    sound = std::move(found);
  });
  if (!sound) lost_manifests_.insert(version);
  return sound;
}

const Table* StoredHistory::table(const Manifest& manifest, const DataRef& data) {
  const Table* sound = nullptr;
  if (lost_tables_.contains(data.attempt)) return sound;
  tolerate(data.attempt, [&] { sound = reader_.table(manifest, data, context_.deadline).get(); });
  if (sound == nullptr) lost_tables_.insert(data.attempt);
  return sound;
}

VersionInfo StoredHistory::at(std::uint64_t version) {
  const ManifestPtr found = manifest(version);
  if (!found) return {};
  VersionInfo info{.lookup_bytes = found->frame_bytes + found->data.table_bytes};
  if (const Table* own = table(*found, found->data)) {
    info.digests = &own->digests;
    if (found->kind == VersionKind::kDelta && !unusable_.contains(found->data.attempt)) {
      info.delta_bytes = found->data.bytes;
    }
  } else if (live_ != nullptr && to_hex(model_digest(*schema_, *live_)) == found->digest) {
    info.digests = live_;
  } else if (const std::optional<DataRef> side = anchor(version)) {
    info.digests = &table(*found, *side)->digests;
  }
  return info;
}

std::optional<DataRef> StoredHistory::anchor(std::uint64_t version) {
  const ManifestPtr found = manifest(version);
  if (!found) return std::nullopt;
  const auto is_usable = [&](const DataRef& data) {
    return table(*found, data) != nullptr && !unusable_.contains(data.attempt);
  };
  if (found->kind == VersionKind::kAnchor && is_usable(found->data)) return found->data;
  if (!probes_anchors_ && !is_listed(version)) return std::nullopt;
  const auto entry = side_anchors_.try_emplace(version);
  std::optional<DataRef>& side = entry.first->second;
  if (entry.second)
    tolerate(std::nullopt, [&] { side = reader_.side_anchor(*found, context_.deadline); });
  return side && is_usable(*side) ? side : std::nullopt;
}

std::optional<std::uint64_t> StoredHistory::anchor_bytes(std::uint64_t version) {
  const std::optional<DataRef> data = anchor(version);
  return data ? std::optional(data->bytes) : std::nullopt;
}

bool StoredHistory::is_listed(std::uint64_t version) {
  if (!listed_anchors_) {
    const Index index = reader_.index(context_.deadline);
    listed_anchors_.emplace(index.anchors.begin(), index.anchors.end());
  }
  return listed_anchors_->contains(version);
}

TensorDigests StoredHistory::base_digests(const std::vector<std::size_t>& tensors) {
  if (base_ == nullptr) return {};
  std::vector<std::size_t> held = tensors;
  std::erase_if(held, [&](std::size_t tensor) { return !base_->map.holds(tensor); });
  TensorDigests digests;
  tolerate(std::nullopt,
           [&] { digests = add_up_some(*schema_, held, sum_tensors(base_->map, held, context_)); });
  return digests;
}

void StoredHistory::rethrow_any_fault() const {
  try {
    if (first_fault_) std::rethrow_exception(first_fault_);
  } catch (const CorruptError& error) {
    fail<CorruptError>("{} If there is no copy, publish a full version.", error.what());
  }
}

}  // namespace sparsesync
