#include "stream/stored_history.h"

#include "delta/part_sums.h"

namespace sparsesync {

StoredHistory::StoredHistory(StreamReader& reader, std::shared_ptr<const Schema> schema,
                             const Manifest& target, const TensorDigests* live, const Base* base,
                             Work& work)
    : reader_(reader),
      schema_(std::move(schema)),
      schema_ref_(target.schema),
      live_(live),
      base_(base),
      work_(work) {}

ManifestPtr StoredHistory::manifest(std::uint64_t version) {
  const auto entry = manifests_.try_emplace(version);
  if (entry.second) {
    tolerate(std::nullopt, [&] {
      ManifestPtr found = reader_.manifest(version, work_.deadline);
      if (found->schema != schema_ref_) fail_damaged("a manifest", "a delta changes the shapes");
      entry.first->second = std::move(found);
    });
  }
  return entry.first->second;
}

const Table* StoredHistory::table(const Manifest& manifest, const PayloadRef& payload) {
  const auto entry = tables_.try_emplace(payload.attempt);
  if (entry.second) {
    tolerate(payload.attempt,
             [&] { entry.first->second = reader_.table(manifest, payload, work_.deadline); });
  }
  return entry.first->second.get();
}

Waypoint StoredHistory::at(std::uint64_t version) {
  const ManifestPtr found = manifest(version);
  if (!found) return {};
  Waypoint point{.lookup_bytes = found->frame_bytes + found->payload.table_bytes};
  if (const Table* own = table(*found, found->payload)) {
    point.digests = &own->digests;
    if (found->kind == VersionKind::kDelta && !unusable_.contains(found->payload.attempt)) {
      point.delta_bytes = found->payload.bytes;
    }
  } else if (live_ != nullptr && to_hex(model_digest(*schema_, *live_)) == found->digest) {
    point.digests = live_;
  } else if (const std::optional<PayloadRef> side = anchor(version)) {
    point.digests = &table(*found, *side)->digests;
  }
  return point;
}

std::optional<PayloadRef> StoredHistory::anchor(std::uint64_t version) {
  const ManifestPtr found = manifest(version);
  if (!found) return std::nullopt;
  const auto is_usable = [&](const PayloadRef& payload) {
    return table(*found, payload) != nullptr && !unusable_.contains(payload.attempt);
  };
  if (found->kind == VersionKind::kAnchor && is_usable(found->payload)) return found->payload;
  if (!probes_anchors_ && !is_listed(version)) return std::nullopt;
  const auto entry = side_anchors_.try_emplace(version);
  std::optional<PayloadRef>& side = entry.first->second;
  if (entry.second)
    tolerate(std::nullopt, [&] { side = reader_.side_anchor(*found, work_.deadline); });
  return side && is_usable(*side) ? side : std::nullopt;
}

std::optional<std::uint64_t> StoredHistory::anchor_bytes(std::uint64_t version) {
  const std::optional<PayloadRef> payload = anchor(version);
  return payload ? std::optional(payload->bytes) : std::nullopt;
}

bool StoredHistory::is_listed(std::uint64_t version) {
  if (!listed_anchors_) {
    const Index index = reader_.index(work_.deadline);
    listed_anchors_.emplace(index.anchors.begin(), index.anchors.end());
  }
  return listed_anchors_->contains(version);
}

TensorDigests StoredHistory::base_digests(const std::vector<std::size_t>& tensors) {
  if (base_ == nullptr) return {};
  std::vector<std::size_t> held = tensors;
  std::erase_if(held, [&](std::size_t tensor) { return !base_->layout.holds(tensor); });
  TensorDigests digests;
  tolerate(std::nullopt, [&] { digests = digest_tensors(base_->layout, held, work_); });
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
