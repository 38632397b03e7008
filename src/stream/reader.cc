#include "stream/reader.h"

#include "base/bounds.h"
#include "base/fail.h"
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

StreamReader::StreamReader(std::shared_ptr<Store> store) : store_(std::move(store)) {
  if (!store_) fail<std::invalid_argument>("the store is null");
}

ManifestPtr StreamReader::head(const Deadline& deadline) {
  std::optional<Found> found = head_ ? probe(head_->version, deadline) : std::nullopt;
  if (!found || found->frame.size() != head_->frame_bytes ||
      checksum_of(found->frame) != head_->checksum) {
    manifests_.clear();
    const std::uint64_t hint = index(deadline).newest;
    found = probe(hint, deadline);
    if (!found && hint != 0) found = probe(0, deadline);
    if (!found) return nullptr;
  }
  ManifestPtr newest = parse(last_after(std::move(*found), deadline));
  const bool lags = head_ && newest->stream == head_->stream && newest->version < head_->version;
  set_head(lags ? head_ : newest);
  return head_;
}

ManifestPtr StreamReader::require_head(const Deadline& deadline) {
  ManifestPtr newest = head(deadline);
  if (!newest) {
    fail<NotFoundError>("there is no stream at {}. Check the path, or publish first.",
                        quote(store_->name()));
  }
  return newest;
}

void StreamReader::set_head(ManifestPtr manifest) {
  if (head_ && head_->stream != manifest->stream) manifests_.clear();
  head_ = std::move(manifest);
  manifests_[head_->version] = head_;
}

std::optional<StreamReader::Found> StreamReader::probe(std::uint64_t version,
                                                       const Deadline& deadline) {
  if (version > kLastVersion) return std::nullopt;
  std::optional<Buffer> frame = get_record(keys::numbered(keys::kManifests, version), deadline);
  if (!frame) return std::nullopt;
  return Found{version, std::move(*frame)};
}

// Steps of 1, 1, 2, 4 and so on, then bisection: a worker in step asks twice.
StreamReader::Found StreamReader::last_after(Found found, const Deadline& deadline) {
  const std::uint64_t first = found.version;
  std::optional<std::uint64_t> absent;
  while (absent != found.version + 1) {
    const std::uint64_t step =
        absent ? (*absent - found.version) / 2 : std::max<std::uint64_t>(found.version - first, 1);
    if (std::optional<Found> next = probe(found.version + step, deadline)) {
      found = std::move(*next);
    } else {
      absent = found.version + step;
    }
  }
  return found;
}

ManifestPtr StreamReader::parse(const Found& found) const {
  const std::string what =
      describe_object(*store_, keys::numbered(keys::kManifests, found.version));
  return std::make_shared<const Manifest>(parse_manifest(found.frame, found.version, what));
}

ManifestPtr StreamReader::manifest(std::uint64_t version, const Deadline& deadline) {
  if (const auto known = manifests_.find(version); known != manifests_.end()) return known->second;
  const std::optional<Found> found = probe(version, deadline);
  if (!found) fail_missing(*store_, keys::numbered(keys::kManifests, version));
  ManifestPtr parsed = parse(*found);
  if (head_ && parsed->stream != head_->stream) {
    fail<NotFoundError>("version {} in {} belongs to another run. Give each run its own location.",
                        version, quote(store_->name()));
  }
  return manifests_[version] = std::move(parsed);
}

std::shared_ptr<const Schema> StreamReader::schema(const Manifest& manifest,
                                                   const Deadline& deadline) {
  if (!schema_ || schema_ref_ != manifest.schema) {
    schema_ = std::make_shared<const Schema>(
        parse_schema_frame(get_meta(manifest.schema, deadline),
                           describe_object(*store_, keys::meta(manifest.schema))));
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
  const std::string what = describe_object(*store_, key);
  const Buffer frame = get(key, {0, data.table_bytes}, deadline);
  auto parsed = std::make_shared<const Table>(parse_table_frame(frame, *tensors, what));
  const bool is_delta = !data.attempt.is_side_anchor && manifest.kind == VersionKind::kDelta;
  if (checksum_of(frame) != data.table_checksum || to_hex(parsed->to) != manifest.digest ||
      parsed->from.has_value() != is_delta) {
    fail_damaged(what, "it belongs to another version");
  }
  return tables_[data.attempt] = std::move(parsed);
}

std::shared_ptr<const CutSums> StreamReader::cut_sums(const Manifest& manifest,
                                                      const Deadline& deadline) {
  if (!manifest.cuts) return nullptr;
  const std::shared_ptr<const Table> own = table(manifest, manifest.data, deadline);
  const Attempt& attempt = manifest.data.attempt;
  if (const auto known = cut_sums_.find(attempt); known != cut_sums_.end()) return known->second;
  const std::string key = keys::cuts(attempt);
  CutSums parsed = parse_cuts_object(get_hashed(key, *manifest.cuts, deadline), *schema_,
                                     own->digests, describe_object(*store_, key));
  return cut_sums_[attempt] = std::make_shared<const CutSums>(std::move(parsed));
}

FileList StreamReader::file_list(const Manifest& manifest, const Deadline& deadline) {
  if (!manifest.side_files) return {};
  return parse_file_list(get_meta(*manifest.side_files, deadline),
                         describe_object(*store_, keys::meta(*manifest.side_files)));
}

SideFiles StreamReader::side_files(const Manifest& manifest, const LocalFiles& read_local,
                                   const Deadline& deadline) {
  SideFiles files;
  std::uint64_t room_bytes = limits::kSideFileBytes;
  for (const auto& [name, ref] : file_list(manifest, deadline)) {
    std::optional<Buffer> content = read_local ? read_local(name) : std::nullopt;
    if (!content || content->size() > room_bytes || content_hash(*content) != ref.content_hash) {
      content = parse_side_file_frame(get_meta(ref.object, deadline), room_bytes,
                                      describe_object(*store_, keys::meta(ref.object)));
    }
    room_bytes -= content->size();
    files.emplace(name, std::move(*content));
  }
  return files;
}

bool StreamReader::is_retained(const Manifest& manifest, const Deadline& deadline) {
  return get_if_present(keys::table(manifest.data.attempt), {0, 1}, deadline).has_value();
}

std::optional<DataRef> StreamReader::side_anchor(const Manifest& manifest,
                                                 const Deadline& deadline) {
  const std::string key = keys::numbered(keys::kAnchors, manifest.version);
  const std::optional<Buffer> frame = get_record(key, deadline);
  if (!frame) return std::nullopt;
  const AnchorRecord record =
      parse_anchor_record(*frame, manifest.version, describe_object(*store_, key));
  return record.stream == manifest.stream ? std::optional(record.data) : std::nullopt;
}

Index StreamReader::index(const Deadline& deadline) {
  const std::optional<Buffer> frame = get_record(keys::kIndex, deadline);
  try {
    return frame ? parse_index(*frame, describe_object(*store_, keys::kIndex)) : Index{};
  } catch (const CorruptError&) {
    return {};
  }
}

void StreamReader::keep_only(std::uint64_t version) {
  std::erase_if(manifests_, [&](const auto& entry) { return entry.first != version; });
  std::erase_if(tables_, [&](const auto& entry) { return entry.first.version != version; });
  std::erase_if(cut_sums_, [&](const auto& entry) { return entry.first.version != version; });
}

std::optional<Buffer> StreamReader::get_if_present(const std::string& key, ByteRange range,
                                                   const Deadline& deadline) {
  deadline.check("reading from the store");
  std::optional<Buffer> bytes = store_->get(key, range, deadline.for_waiting());
  if (bytes) downloaded_bytes_ += bytes->size();
  return bytes;
}

std::optional<Buffer> StreamReader::get_record(const std::string& key, const Deadline& deadline) {
  return get_if_present(key, {0, limits::kRecordBytes}, deadline);
}

Buffer StreamReader::get(const std::string& key, ByteRange range, const Deadline& deadline) {
  std::optional<Buffer> bytes = get_if_present(key, range, deadline);
  if (!bytes) fail_missing(*store_, key);
  if (bytes->size() != range.length) fail_damaged(describe_object(*store_, key), "it is cut short");
  return std::move(*bytes);
}

Buffer StreamReader::get_hashed(const std::string& key, const MetaRef& ref,
                                const Deadline& deadline) {
  Buffer object = get(key, {0, ref.bytes}, deadline);
  if (content_hash(object) != ref.hash) {
    fail_damaged(describe_object(*store_, key), "its checksum is wrong");
  }
  return object;
}

Buffer StreamReader::get_meta(const MetaRef& ref, const Deadline& deadline) {
  return get_hashed(keys::meta(ref), ref, deadline);
}

}  // namespace sparsesync
