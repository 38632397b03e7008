#include "relay/relay_maintenance.h"

#include "base/fail.h"
#include "maintain/anchors.h"
#include "store/builtin.h"
#include "stream/objects.h"
#include "stream/upload.h"

namespace sparsesync {

RelayMaintenance::RelayMaintenance(std::shared_ptr<RelayStore> view, Cache& cache,
                                   const RelayOptions& options, Warn warn)
    : view_(std::move(view)),
      cache_(cache),
      options_(options),
      warn_(std::move(warn)),
      client_(view_, open_base(options.base), cache.folder()),
      reader_(client_.reader()),
      folder_client_(open_directory_store(cache.folder()), open_base(options.base), cache.folder()),
      compactor_(folder_client_, cache.folder()) {
  require_valid_keep(options.keep);
  require_thread_count(options.threads);
}

void RelayMaintenance::look_after(const ManifestPtr& head, const Deadline& deadline) {
  if (std::exchange(stream_, head->stream) != head->stream) {
    known_anchors_.clear();
    has_usable_base_ = client_.has_base();
    has_told_of_base_ = false;
  }
  client_.forget_all_but(head->version);
  reader_.set_head(head);
  const std::exception_ptr damage = catch_damage([&] {
    if (fetch_ahead(head, deadline) && !is_due(*head, deadline)) return;
    // On a full disk, only this makes room for the anchor.
    trim(*head, deadline);
    if (can_build(*head, deadline)) return build_anchor(head, deadline);
    fetch_data(*head, head->data, deadline);
    remove_uncovered(*head, deadline);
  });
  client_.forget_all_but(head->version);
  trim(*head, deadline);
  if (!damage) return build_spans(deadline);
  cache_.distrust();
  remove_uncovered(*head, deadline);
  std::rethrow_exception(damage);
}

// False if it takes a new anchor to cover the head.
bool RelayMaintenance::fetch_ahead(const ManifestPtr& head, const Deadline& deadline) {
  catch_damage([&] {
    const ManifestPtr whole = view_->offline_range().whole;
    if ((!whole || whole->root != head->root) && !find_start(head, deadline)) return;
    for (OfflineRange now = view_->offline_range(); now.whole && now.whole->version < head->version;
         now = view_->offline_range()) {
      const ManifestPtr next = reader_.manifest(now.whole->version + 1, deadline);
      // Far behind, upstream's anchor may be cheaper than the deltas that are not here yet.
      if (!now.is_near(*head) && !cache_.find(keys::table(next->data.attempt))) return;
      fetch_data(*next, next->data, deadline);
      if (next->side_files != now.whole->side_files) fetch_side_files(*next, deadline);
      cover(now.start, next, deadline);
    }
  });
  const ManifestPtr whole = view_->offline_range().whole;
  return whole && whole->checksum == head->checksum;
}

bool RelayMaintenance::find_start(const ManifestPtr& head, const Deadline& deadline) {
  const std::vector<std::uint64_t> own = list_numbers(*view_, keys::kAnchors, deadline);
  const auto after = std::upper_bound(own.begin(), own.end(), head->version);
  const bool has_own = after != own.begin() && after[-1] >= head->root;
  const ManifestPtr start = reader_.manifest(has_own ? after[-1] : head->root, deadline);
  std::optional<DataRef> anchor = start->data;
  if (has_own) {
    anchor = reader_.side_anchor(*start, deadline);
  } else if (start->kind != VersionKind::kAnchor ||
             (!cache_.find(keys::table(anchor->attempt)) &&
              (is_due(*head, deadline) || (start->version == 0 && has_usable_base_)))) {
    return false;
  }
  if (!anchor) return false;
  fetch_data(*start, *anchor, deadline);
  fetch_side_files(*start, deadline);
  cover(start->version, start, deadline);
  return true;
}

void RelayMaintenance::fetch_data(const Manifest& manifest, const DataRef& data,
                                  const Deadline& deadline) {
  std::vector<std::string> objects =
      keys::buckets(data.attempt, *reader_.table(manifest, data, deadline));
  if (manifest.cuts && !data.attempt.is_side) objects.push_back(keys::cuts(data.attempt));
  objects.push_back(keys::table(data.attempt));
  objects.push_back(keys::meta(manifest.schema));
  fetch_all(objects, deadline);
}

void RelayMaintenance::fetch_side_files(const Manifest& manifest, const Deadline& deadline) {
  std::vector<std::string> objects;
  for (const auto& file : reader_.file_list(manifest, deadline)) {
    objects.push_back(keys::meta(file.second.object));
  }
  fetch_all(objects, deadline);
}

void RelayMaintenance::fetch_all(const std::vector<std::string>& keys, const Deadline& deadline) {
  Transfers transfers(view_->parallel_transfers(), deadline);
  for (const std::string& key : keys) {
    transfers.add([&](const Deadline& lane) {
      if (view_->get(key, {0, 0}, lane) && cache_.find(key)) return;
      fail<NotFoundError>("{} is missing or damaged, or cannot be kept here.",
                          describe_object(*view_, key));
    });
  }
  transfers.wait(keys.size(), deadline, "fetching from upstream");
}

bool RelayMaintenance::is_due(const Manifest& head, const Deadline& deadline) {
  const Index own{head.version, list_numbers(*view_, keys::kAnchors, deadline)};
  return is_anchor_due(reader_, head, own, deadline);
}

// Without this check, each version would search the whole history for an anchor in vain.
bool RelayMaintenance::can_build(const Manifest& head, const Deadline& deadline) {
  if (has_usable_base_ || reader_.manifest(head.root, deadline)->kind != VersionKind::kBase ||
      !reader_.index(deadline).anchors.empty()) {
    return true;
  }
  if (!std::exchange(has_told_of_base_, true)) {
    warn_(
        "the stream has no anchor, so late joiners need the base and upstream. Give the relay the "
        "base with --base, and it builds anchors.");
  }
  return false;
}

void RelayMaintenance::build_anchor(const ManifestPtr& head, const Deadline& deadline) {
  GroupCall context(options_.threads, deadline);
  try {
    const DigestedWeights weights = result_of(client_.fetch_all(head, context));
    const UploadOptions upload{.cuts = cuts_for_anchor(reader_, *head, deadline)};
    write_anchor(reader_, *head, weights, {upload, true}, context);
  } catch (const MismatchError& error) {
    has_usable_base_ = false;
    throw NotFoundError(error.what());
  }
  ++anchors_built_;
  known_anchors_[head->version] = true;
  fetch_side_files(*head, deadline);
  cover(head->version, head, deadline);
}

void RelayMaintenance::cover(std::uint64_t start, ManifestPtr whole, const Deadline& deadline) {
  const std::uint64_t anchor_bytes = expected_anchor_bytes(*reader_.schema(*whole, deadline));
  view_->set_offline_range({start, std::move(whole), anchor_bytes});
}

// Workers can do without them, so a failure holds nothing else up.
void RelayMaintenance::build_spans(const Deadline& deadline) {
  const OfflineRange range = view_->offline_range();
  if (!range.whole || range.whole->version < kShortestSpan) return;
  try {
    StreamReader& folder = folder_client_.reader();
    folder_client_.forget_all_but(range.whole->version);
    folder.set_head(range.whole);
    const Index index = write_index(folder.store(), range.whole->version, deadline);
    const std::uint64_t oldest =
        std::min(range.start, index.anchors.empty() ? range.start : index.anchors.front());
    GroupCall call(options_.threads, deadline);
    spans_built_ += compactor_.update(*range.whole, oldest, call).added;
    has_told_of_spans_ = false;
  } catch (const Error& error) {
    deadline.check("building spans");
    if (!std::exchange(has_told_of_spans_, true))
      warn_(fmt::format("{} No spans are built meanwhile.", error.what()));
  }
}

void RelayMaintenance::trim(const Manifest& head, const Deadline& deadline) {
  catch_damage([&] {
    view_->raise_floor(head,
                       collect(client_, head, options_.keep, known_anchors_, deadline).oldest);
  });
}

// Old versions that no anchor here leads to. They are fetched again if a worker asks.
void RelayMaintenance::remove_uncovered(const Manifest& head, const Deadline& deadline) {
  const ManifestPtr whole = view_->offline_range().whole;
  for (const ObjectInfo& object : view_->list(keys::kData, deadline)) {
    const std::optional<std::uint64_t> version = keys::version_of(object.key);
    if (!version || *version > head.version || (whole && *version <= whole->version)) continue;
    if (head.version - *version >= options_.keep) cache_.remove(object.key);
  }
}

}  // namespace sparsesync
