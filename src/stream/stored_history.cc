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

void StoredHistory::note_lost_record(const std::exception_ptr& fault) {
  if (!first_fault_ && !is_on_guessed_path_) first_fault_ = fault;
}

ManifestPtr StoredHistory::manifest(std::uint64_t version) {
  ManifestPtr sound;
  std::exception_ptr& fault = lost_manifests_[version];
  if (!fault) {
    fault = catch_damage([&] {
      ManifestPtr found = reader_.manifest(version, context_.deadline);
      if (found->schema != request_.target->schema)
        fail_damaged("a manifest", "a delta changes the shapes");
      sound = std::move(found);
    });
  }
  note_lost_record(fault);
  return sound;
}

const Table* StoredHistory::table(const Manifest& manifest, const DataRef& data) {
  const Table* sound = nullptr;
  std::exception_ptr& fault = lost_tables_[data.attempt];
  if (!fault)
    fault = catch_damage([&] { sound = reader_.table(manifest, data, context_.deadline).get(); });
  if (fault) unusable_.insert(data.attempt);
  note_lost_record(fault);
  return sound;
}

// Plans go back from the target: to the likely start, or else twice as far each time.
void StoredHistory::expect_walk_from(std::uint64_t version) {
  constexpr std::uint64_t kMostVersions = 64;
  is_on_guessed_path_ = false;
  if (version >= oldest_read_) return;
  const std::optional<std::uint64_t>& start = request_.likely_start;
  const std::uint64_t more =
      start && *start <= version ? version - *start : request_.target->version - version;
  oldest_read_ = version - std::min({more, version, kMostVersions - 1});
  reader_.read_ahead(oldest_read_, version, {.cut_sums = !split_.empty()}, context_.deadline);
}

PlannedVersion StoredHistory::at(std::uint64_t version) {
  const ManifestPtr found = manifest(version);
  if (!found) return {};
  PlannedVersion info{.lookup_bytes = found->frame_bytes + found->data.table_bytes};
  if (const Table* own = table(*found, found->data)) {
    info.digests = &own->digests;
    if (found->kind == VersionKind::kDelta && !unusable_.contains(found->data.attempt)) {
      info.delta_bytes = found->data.bytes;
    }
  } else if (request_.live != nullptr &&
             to_hex(model_digest(*schema_, *request_.live)) == found->digest) {
    info.digests = request_.live;
  } else if (version == 0 && is_base(*found)) {
    info.digests = &base_digests_;
  } else if (const std::optional<DataRef> side = anchor(version)) {
    info.digests = &table(*found, *side)->digests;
  }
  return info;
}

const TensorDigests* StoredHistory::live_digests_at(std::uint64_t version,
                                                    const PlannedVersion& info) {
  return !split_.empty() && request_.has_partial_digests ? partial_digests(version) : info.digests;
}

// A worker that is where it thinks, and too close for any span, does not ask for the list.
bool StoredHistory::is_near() {
  const std::uint64_t target = request_.target->version;
  const std::uint64_t start = request_.likely_start.value_or(UINT64_MAX);
  if (request_.live == nullptr || start > target || target - start >= kShortestSpan) return false;
  expect_walk_from(target);
  const TensorDigests* digests = live_digests_at(start, at(start));
  return digests != nullptr && std::ranges::all_of(request_.tensors, [&](std::size_t tensor) {
           return (*digests)[tensor] == (*request_.live)[tensor];
         });
}

void StoredHistory::read_spans() {
  const Manifest& target = *request_.target;
  reader_.read_ahead_for_plan(target, context_.deadline);
  listed_anchors();
  do_without_spans_on_failure([&] {
    for (const DataRef& span : reader_.span_list(target, context_.deadline).spans) {
      if (span.attempt.version <= target.version)
        spans_[{span.from.value(), span.attempt.version}] = span;
    }
  });
}

std::optional<Shortcuts> StoredHistory::shortcuts() {
  const Manifest& target = *request_.target;
  if (target.version < kShortestSpan || request_.tensors.empty() || is_near()) return std::nullopt;
  if (!std::exchange(has_read_spans_, true)) read_spans();
  if (spans_.empty()) return std::nullopt;

  std::vector<Edge> edges;
  for (const auto& entry : spans_) edges.push_back(edge_of(entry.second));
  const std::uint64_t anchor_bytes = schema_->dense_bytes() / 2;
  const std::uint64_t deltas = target.version - target.root;
  const std::uint64_t delta_bytes = deltas == 0 ? anchor_bytes : target.replay_bytes / deltas;
  Shortcuts found{{std::move(edges), delta_bytes, replay_cost(0, *schema_)}};
  if (target.root > 0) found.router.rule_out({target.root - 1, target.root});

  // Workers often start with the base as their weights.
  if (request_.live != nullptr || has_base()) found.starts.push_back({0});
  if (request_.live != nullptr && request_.likely_start.value_or(UINT64_MAX) <= target.version) {
    found.starts.push_back({request_.likely_start.value()});
  }
  const auto after = listed_anchors().upper_bound(target.version);
  const std::uint64_t listed = after == listed_anchors().begin() ? 0 : *std::prev(after);
  found.starts.push_back({std::max(listed, target.root), anchor_bytes});
  return found;
}

Path StoredHistory::find_lost(const Path& path) {
  is_on_guessed_path_ = true;
  std::vector<std::uint64_t> versions = {request_.target->version};
  StreamReader::Records records{.cut_sums = !split_.empty()};
  for (const Edge& edge : path) {
    versions.push_back(edge.from);
    if (edge.is_span()) records.spans.push_back(data_of(edge));
  }
  reader_.read_ahead(versions, records, context_.deadline);
  Path lost = path;
  std::erase_if(lost, [&](const Edge& edge) {
    return edge.is_span() ? is_usable(data_of(edge)) : at(edge.to).delta_bytes.has_value();
  });
  return lost;
}

bool StoredHistory::is_usable(const DataRef& span) {
  if (unusable_.contains(span.attempt)) return false;
  bool fits = false;
  do_without_spans_on_failure([&] {
    if (!manifest(span.from.value()) || !manifest(span.attempt.version)) return;
    reader_.span_table(span, context_.deadline);
    fits = true;
  });
  if (!fits) unusable_.insert(span.attempt);
  return fits;
}

DataRef StoredHistory::data_of(const Edge& edge) {
  return edge.is_span() ? spans_.at({edge.from, edge.to})
                        : reader_.manifest(edge.to, context_.deadline)->data;
}

bool StoredHistory::suits_live(std::uint64_t version) {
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
  if (!probes_anchors_ && !listed_anchors().contains(version)) return std::nullopt;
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

const std::set<std::uint64_t>& StoredHistory::listed_anchors() {
  if (!listed_anchors_) {
    const Index index = reader_.index(context_.deadline);
    listed_anchors_.emplace(index.anchors.begin(), index.anchors.end());
  }
  return *listed_anchors_;
}

TensorDigests StoredHistory::base_digests(const std::vector<std::size_t>& tensors) {
  if (base_ == nullptr) return {};
  base_digests_.resize(schema_->size(), kNoDigest);
  std::vector<std::size_t> unread = tensors;
  std::erase_if(unread, [&](std::size_t tensor) {
    return !base_->map.holds(tensor) || base_digests_[tensor] != kNoDigest;
  });
  tolerate(std::nullopt, [&] {
    const TensorDigests digests =
        add_up(*schema_, unread, sum_tensors(base_->map, unread, context_), OnDoubt::kGiveNone);
    for (const std::size_t tensor : unread) base_digests_[tensor] = digests[tensor];
  });
  return base_digests_;
}

// A span from the base outlasts the base's own table.
bool StoredHistory::is_base(const Manifest& manifest) {
  return has_base() &&
         to_hex(model_digest(*schema_, base_digests(schema_->all()))) == manifest.digest;
}

void StoredHistory::rethrow_any_fault() const {
  try {
    if (first_fault_) std::rethrow_exception(first_fault_);
  } catch (const CorruptError& error) {
    fail<CorruptError>("{} If there is no copy, publish a full version.", error.what());
  }
}

}  // namespace sparsesync
