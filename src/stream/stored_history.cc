#include "stream/stored_history.h"

#include "delta/part_sums.h"

namespace sparsesync {

StoredHistory::StoredHistory(StreamReader& reader, std::shared_ptr<const Schema> schema,
                             const FetchRequest& request, const LocalCopy* base,
                             CallContext& context)
    : reader_(reader),
      schema_(std::move(schema)),
      request_(request),
      base_(base),
      context_(context) {
  if (request.share == nullptr) return;
  std::ranges::copy_if(request.tensors, std::back_inserter(split_),
                       [&](std::size_t tensor) { return request.share->is_split(tensor); });
}

ManifestPtr StoredHistory::manifest(std::uint64_t version) {
  ManifestPtr sound;
  if (lost_manifests_.contains(version)) return sound;
  tolerate(std::nullopt, [&] {
    ManifestPtr found = reader_.manifest(version, context_.deadline);
    if (found->schema != request_.target->schema)
      fail_damaged("a manifest", "a delta changes the shapes");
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

// Plans go back from the target: to the likely start, or else twice as far each time.
void StoredHistory::read_ahead_from(std::uint64_t version) {
  constexpr std::uint64_t kMostVersions = 64;
  if (version >= oldest_read_) return;
  const std::optional<std::uint64_t>& start = request_.likely_start;
  const std::uint64_t more =
      start && *start <= version ? version - *start : request_.target->version - version;
  oldest_read_ = version - std::min({more, version, kMostVersions - 1});
  reader_.read_ahead(oldest_read_, version, {.cut_sums = !split_.empty()}, context_.deadline);
}

VersionInfo StoredHistory::at(std::uint64_t version) {
  read_ahead_from(version);
  const ManifestPtr found = manifest(version);
  if (!found) return {};
  VersionInfo info{.lookup_bytes = found->frame_bytes + found->data.table_bytes};
  if (const Table* own = table(*found, found->data)) {
    info.digests = &own->digests;
    if (found->kind == VersionKind::kDelta && !unusable_.contains(found->data.attempt)) {
      info.delta_bytes = found->data.bytes;
    }
  } else if (request_.live != nullptr &&
             to_hex(model_digest(*schema_, *request_.live)) == found->digest) {
    info.digests = request_.live;
  } else if (const std::optional<DataRef> side = anchor(version)) {
    info.digests = &table(*found, *side)->digests;
  }
  return info;
}

const TensorDigests* StoredHistory::live_digests_at(std::uint64_t version,
                                                    const VersionInfo& info) {
  if (split_.empty()) return info.digests;
  if (version >= oldest_live_start_ && version < request_.target->version &&
      !suits_share(version + 1)) {
    oldest_live_start_ = version + 1;
  }
  if (version < oldest_live_start_) return nullptr;
  return request_.has_partial_digests ? partial_digests(version) : info.digests;
}

bool StoredHistory::suits_share(std::uint64_t version) {
  if (split_.empty()) return true;
  const ManifestPtr found = manifest(version);
  const Table* own = found ? table(*found, found->data) : nullptr;
  return own != nullptr &&
         (own->profile == Profile::kSliceable || partial_digests(version) != nullptr);
}

const TensorDigests* StoredHistory::partial_digests(std::uint64_t version) {
  const auto [entry, is_new] = partial_digests_.try_emplace(version);
  std::optional<TensorDigests>& digests = entry->second;
  if (!is_new) return digests ? &*digests : nullptr;
  const ManifestPtr found = manifest(version);
  const Table* own = found ? table(*found, found->data) : nullptr;
  std::shared_ptr<const CutSums> sums;
  if (own != nullptr)
    tolerate(std::nullopt, [&] { sums = reader_.cut_sums(*found, context_.deadline); });
  if (!sums) return nullptr;
  TensorDigests partial = own->digests;
  for (const std::size_t tensor : split_) {
    const std::optional<std::uint64_t> digest = sums->partial_digest(*request_.share, tensor);
    if (!digest) return nullptr;
    partial[tensor] = *digest;
  }
  return &digests.emplace(std::move(partial));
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
  tolerate(std::nullopt, [&] {
    digests = add_up(*schema_, held, sum_tensors(base_->map, held, context_), OnDoubt::kGiveNone);
  });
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
