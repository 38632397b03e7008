#include "stream/reader.h"

#include <numeric>
#include "base/bounds.h"
#include "base/fail.h"
#include "base/scope_exit.h"
#include "format/frame.h"
#include "stream/objects.h"

namespace sparsesync {
namespace {

[[noreturn]] void fail_missing(const Store& store, const std::string& key) {
  const std::optional<Attempt> attempt = keys::attempt_of(key);
  if (!attempt) {
    fail<NotFoundError>("{} is missing. If the store is being copied, try again.",
                        describe_object(store, key));
  }
  fail<NotFoundError>(
      "version {} lacks {}: retention removed it, or it is still being copied. 'sparsesync log' "
      "lists what is kept.",
      attempt->version, describe_object(store, key));
}

}  // namespace

ManifestPtr StreamReader::head(const Deadline& deadline) {
  ManifestPtr head = heads_.find(std::exchange(expected_, std::nullopt), deadline);
  // The store may have been restored at any moment, so only the head's parent is known to be right.
  std::erase_if(manifests_,
                [&](const auto& entry) { return !head || entry.second->checksum != head->parent; });
  if (head) manifests_[head->version] = head;
  return head;
}

ManifestPtr StreamReader::require_head(const Deadline& deadline) {
  ManifestPtr newest = head(deadline);
  if (!newest) {
    fail<NotFoundError>("there is no stream at {}. Check the path, or publish first.",
                        quote(store().name()));
  }
  return newest;
}

void StreamReader::set_head(ManifestPtr manifest) {
  if (heads_.head() && heads_.head()->stream != manifest->stream) manifests_.clear();
  manifests_[manifest->version] = manifest;
  heads_.set_head(std::move(manifest));
}

void StreamReader::read_ahead(std::uint64_t first, std::uint64_t last, const Records& records,
                              const Deadline& deadline) {
  std::vector<std::uint64_t> versions(last + 1 - first);
  std::iota(versions.begin(), versions.end(), first);
  read_ahead(versions, records, deadline);
}

void StreamReader::read_ahead_for_plan(const Manifest& target, const Deadline& deadline) {
  std::vector<ObjectReader::Request> requests = {{keys::kIndex, limits::kRecordBytes},
                                                 {keys::kSpanList, limits::kRecordBytes}};
  if (!tables_.contains(target.data.attempt))
    requests.push_back({keys::table(target.data.attempt), target.data.table_bytes});
  objects_.ask_at_once(std::move(requests), deadline);
}

// What is lost or damaged shows when it is needed.
void StreamReader::read_ahead(const std::vector<std::uint64_t>& versions, const Records& records,
                              const Deadline& deadline) {
  std::vector<ObjectReader::Request> requests;
  for (const std::uint64_t version : versions) {
    if (!knows_manifest(version))
      requests.push_back({keys::numbered(keys::kManifests, version), limits::kRecordBytes});
  }
  for (const DataRef& span : records.spans) {
    if (!tables_.contains(span.attempt))
      requests.push_back({keys::table(span.attempt), span.table_bytes});
  }
  const ScopeExit forgets([&] { objects_.forget_misses(); });
  objects_.ask_at_once(std::exchange(requests, {}), deadline);
  for (const std::uint64_t version : versions) {
    if (!knows_manifest(version) && !objects_.has_answer(keys::numbered(keys::kManifests, version)))
      continue;
    catch_damage([&] {
      const ManifestPtr found = manifest(version, deadline);
      const Attempt& attempt = found->data.attempt;
      if (records.tables && !tables_.contains(attempt))
        requests.push_back({keys::table(attempt), found->data.table_bytes});
      if (records.cut_sums && found->cuts && !cut_sums_.contains(attempt))
        requests.push_back({keys::cuts(attempt), found->cuts->bytes});
    });
  }
  objects_.ask_at_once(std::move(requests), deadline);
}

ManifestPtr StreamReader::manifest(std::uint64_t version, const Deadline& deadline) {
  if (const auto known = manifests_.find(version); known != manifests_.end()) return known->second;
  const std::string key = keys::numbered(keys::kManifests, version);
  const std::optional<Buffer> frame =
      version <= kLastVersion ? get_record(key, deadline) : std::nullopt;
  if (!frame) fail_missing(store(), key);
  auto parsed = std::make_shared<const Manifest>(
      parse_manifest(*frame, version, describe_object(store(), key)));
  if (heads_.head() && parsed->stream != heads_.head()->stream) {
    fail<NotFoundError>("version {} in {} belongs to another run. Give each run its own location.",
                        version, quote(store().name()));
  }
  return manifests_[version] = std::move(parsed);
}

std::shared_ptr<const Schema> StreamReader::schema(const Manifest& manifest,
                                                   const Deadline& deadline) {
  if (!schema_ || schema_ref_ != manifest.schema) {
    schema_ = std::make_shared<const Schema>(
        parse_schema_frame(get_meta(manifest.schema, deadline),
                           describe_object(store(), keys::meta(manifest.schema))));
    schema_ref_ = manifest.schema;
    tables_.clear();
    cut_sums_.clear();
  }
  return schema_;
}

std::shared_ptr<const Table> StreamReader::table(const Manifest& manifest, const DataRef& data,
                                                 const Deadline& deadline) {
  const std::shared_ptr<const Schema> tensors = schema(manifest, deadline);
  if (const auto known = tables_.find(data.attempt); known != tables_.end()) return known->second;
  const std::string key = keys::table(data.attempt);
  const std::string what = describe_object(store(), key);
  const Buffer frame = get(key, {0, data.table_bytes}, deadline);
  auto parsed = std::make_shared<const Table>(parse_table_frame(frame, *tensors, what));

  if (checksum_of(frame) != data.table_checksum || to_hex(parsed->to) != manifest.digest ||
      parsed->from.has_value() != data.from.has_value()) {
    fail_damaged(what, "it belongs to another version");
  }
  return tables_[data.attempt] = std::move(parsed);
}

std::shared_ptr<const Table> StreamReader::span_table(const DataRef& span,
                                                      const Deadline& deadline) {
  std::shared_ptr<const Table> found =
      table(*manifest(span.attempt.version, deadline), span, deadline);
  if (to_hex(found->from.value()) != manifest(span.from.value(), deadline)->digest) {
    fail_damaged(describe_object(store(), keys::table(span.attempt)),
                 "it starts from another version");
  }
  return found;
}

std::shared_ptr<const CutSums> StreamReader::cut_sums(const Manifest& manifest,
                                                      const Deadline& deadline) {
  if (!manifest.cuts) return nullptr;
  const std::shared_ptr<const Table> own = table(manifest, manifest.data, deadline);
  const Attempt& attempt = manifest.data.attempt;
  if (const auto known = cut_sums_.find(attempt); known != cut_sums_.end()) return known->second;
  const std::string key = keys::cuts(attempt);
  CutSums parsed = parse_cuts_object(get_hashed(key, *manifest.cuts, deadline), *schema_,
                                     own->digests, describe_object(store(), key));
  return cut_sums_[attempt] = std::make_shared<const CutSums>(std::move(parsed));
}

FileList StreamReader::file_list(const Manifest& manifest, const Deadline& deadline) {
  if (!manifest.side_files) return {};
  return parse_file_list(get_meta(*manifest.side_files, deadline),
                         describe_object(store(), keys::meta(*manifest.side_files)));
}

SideFiles StreamReader::side_files(const Manifest& manifest, const LocalFiles& read_local,
                                   const Deadline& deadline) {
  SideFiles files;
  std::uint64_t room_bytes = limits::kSideFileBytes;
  for (const auto& [name, ref] : file_list(manifest, deadline)) {
    std::optional<Buffer> content = read_local ? read_local(name) : std::nullopt;
    if (!content || content->size() > room_bytes || content_hash(*content) != ref.content_hash) {
      content = parse_side_file_frame(get_meta(ref.object, deadline), room_bytes,
                                      describe_object(store(), keys::meta(ref.object)));
    }
    room_bytes -= content->size();
    files.emplace(name, std::move(*content));
  }
  return files;
}

bool StreamReader::is_retained(const Manifest& manifest, const Deadline& deadline) {
  objects_.forget_answers();  // Callers ask because it may have changed just now.
  return objects_.get(keys::table(manifest.data.attempt), {0, 1}, deadline).has_value();
}

std::optional<DataRef> StreamReader::side_anchor(const Manifest& manifest,
                                                 const Deadline& deadline) {
  const std::optional<AnchorRecord> record = anchor_record(manifest, deadline);
  return record ? std::optional(record->data) : std::nullopt;
}

std::optional<AnchorRecord> StreamReader::anchor_record(const Manifest& manifest,
                                                        const Deadline& deadline) {
  const std::string key = keys::numbered(keys::kAnchors, manifest.version);
  const std::optional<Buffer> frame = get_record(key, deadline);
  if (!frame) return std::nullopt;
  const AnchorRecord record =
      parse_anchor_record(*frame, manifest.version, describe_object(store(), key));
  return record.stream == manifest.stream ? std::optional(record) : std::nullopt;
}

Index StreamReader::index(const Deadline& deadline) {
  return read_index(objects_, deadline);
}

SpanList StreamReader::span_list(const Manifest& any, const Deadline& deadline) {
  const std::optional<Buffer> frame = get_record(keys::kSpanList, deadline);
  if (!frame) return {};
  SpanList list = parse_span_list(*frame, describe_object(store(), keys::kSpanList));
  return list.stream == any.stream ? std::move(list) : SpanList();
}

void StreamReader::keep_only(std::uint64_t version) {
  objects_.forget_answers();
  std::erase_if(manifests_, [&](const auto& entry) { return entry.first != version; });
  std::erase_if(tables_, [&](const auto& entry) { return entry.first.version != version; });
  std::erase_if(cut_sums_, [&](const auto& entry) { return entry.first.version != version; });
}

std::optional<Buffer> StreamReader::get_record(const std::string& key, const Deadline& deadline) {
  return objects_.get(key, {0, limits::kRecordBytes}, deadline);
}

Buffer StreamReader::get(const std::string& key, ByteRange range, const Deadline& deadline) {
  std::optional<Buffer> bytes = objects_.get(key, range, deadline);
  if (!bytes) fail_missing(store(), key);
  if (bytes->size() != range.length) fail_damaged(describe_object(store(), key), "it is cut short");
  return std::move(*bytes);
}

Buffer StreamReader::get_hashed(const std::string& key, const MetaRef& ref,
                                const Deadline& deadline) {
  Buffer object = get(key, {0, ref.bytes}, deadline);
  if (content_hash(object) != ref.hash) {
    fail_damaged(describe_object(store(), key), "its checksum is wrong");
  }
  return object;
}

Buffer StreamReader::get_meta(const MetaRef& ref, const Deadline& deadline) {
  return get_hashed(keys::meta(ref), ref, deadline);
}

}  // namespace sparsesync
