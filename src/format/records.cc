#include "format/records.h"

#include <algorithm>
#include <array>

#include "base/bounds.h"
#include "base/compress.h"
#include "base/fail.h"
#include "base/folder.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/wire.h"
#include "format/frame.h"

namespace sparsesync {
namespace {

constexpr std::array<std::string_view, 3> kKindNames = {"delta", "anchor", "base"};

Buffer make_json_frame(FrameKind kind, const Json& object) {
  return make_frame(kind, bytes_of(object.dump()));
}

Json parse_json_frame(Bytes frame, FrameKind kind, std::string_view what) {
  return parse_json_object(text_of(only_frame(frame, kind, what).body), what);
}

std::string take_hash(const JsonFields& fields, const char* key, std::string_view what) {
  const std::string& hash = fields.text(key);
  if (hash.size() != 32 || hash.find_first_not_of("0123456789abcdef") != std::string::npos) {
    fail_damaged(what, "a digest is not 32 hex digits");
  }
  return hash;
}

Json to_json(const MetaRef& ref) {
  return {{"hash", ref.hash}, {"bytes", ref.bytes}};
}

MetaRef take_meta_ref(const Json& object, std::string_view what) {
  const JsonFields fields(object, what);
  MetaRef ref{take_hash(fields, "hash", what), fields.number("bytes")};
  if (ref.bytes > limits::kTableBytes)
    fail_damaged(what, "it names an object above the size limit");
  return ref;
}

Json to_json(const DataRef& ref) {
  return {{"attempt", to_hex(ref.attempt.id)},
          {"table_bytes", ref.table_bytes},
          {"table_checksum", to_hex(ref.table_checksum)},
          {"bytes", ref.bytes}};
}

DataRef take_data_ref(const JsonFields& record, std::uint64_t version, bool is_side,
                      std::string_view what) {
  if (record.number("version") != version) fail_damaged(what, "it belongs to another version");
  const JsonFields fields(record.object("payload"), what);
  const DataRef ref{{version, is_side, fields.hex("attempt")},
                    fields.number("table_bytes"),
                    fields.hex("table_checksum"),
                    fields.number("bytes")};
  if (ref.table_bytes > limits::kTableBytes)
    fail_damaged(what, "its table is above the size limit");
  return ref;
}

VersionKind take_kind(const JsonFields& fields, std::string_view what) {
  const auto* found = std::find(kKindNames.begin(), kKindNames.end(), fields.text("kind"));
  if (found == kKindNames.end()) fail_damaged(what, "its kind is unknown");
  return static_cast<VersionKind>(found - kKindNames.begin());
}

}  // namespace

std::string content_hash(Bytes content) {
  return to_hex(hash128(content));
}

std::string_view kind_name(VersionKind kind) {
  return kKindNames.at(static_cast<std::size_t>(kind));
}

Buffer make_record(const Manifest& manifest) {
  Json object = {{"stream", to_hex(manifest.stream)},
                 {"version", manifest.version},
                 {"epoch", manifest.epoch},
                 {"parent", to_hex(manifest.parent)},
                 {"digest", manifest.digest},
                 {"metadata", manifest.metadata},
                 {"schema", to_json(manifest.schema)},
                 {"kind", kind_name(manifest.kind)},
                 {"payload", to_json(manifest.data)},
                 {"changed", manifest.changed},
                 {"root", manifest.root},
                 {"replay_bytes", manifest.replay_bytes}};
  if (manifest.side_files) object["side_files"] = to_json(*manifest.side_files);
  if (manifest.cuts) object["cuts"] = to_json(*manifest.cuts);
  if (manifest.time)
    object["time_ms"] = static_cast<std::uint64_t>(std::max(1000 * *manifest.time, 0.0));
  return make_json_frame(FrameKind::kManifest, object);
}

Manifest parse_manifest(Bytes frame, std::uint64_t version, std::string_view what) {
  const Json object = parse_json_frame(frame, FrameKind::kManifest, what);
  const JsonFields fields(object, what);
  Manifest manifest{.stream = fields.hex("stream"),
                    .version = version,
                    .epoch = fields.number("epoch"),
                    .parent = fields.hex("parent"),
                    .digest = take_hash(fields, "digest", what),
                    .metadata = fields.text("metadata"),
                    .schema = take_meta_ref(fields.object("schema"), what),
                    .kind = take_kind(fields, what),
                    .data = take_data_ref(fields, version, false, what),
                    .changed = fields.number("changed"),
                    .root = fields.number("root"),
                    .replay_bytes = fields.number("replay_bytes"),
                    .checksum = checksum_of(frame),
                    .frame_bytes = frame.size()};
  if (fields.has("side_files")) {
    manifest.side_files = take_meta_ref(fields.object("side_files"), what);
  }
  if (fields.has("cuts")) manifest.cuts = take_meta_ref(fields.object("cuts"), what);
  if (fields.has("time_ms")) manifest.time = static_cast<double>(fields.number("time_ms")) / 1000;
  if (manifest.root > version ||
      (manifest.kind == VersionKind::kDelta) == (manifest.root == version)) {
    fail_damaged(what, "its kind does not go with its root");
  }
  if (manifest.kind == VersionKind::kDelta) manifest.data.from = version - 1;
  parse_json_object(manifest.metadata, what);
  return manifest;
}

Buffer make_record(const AnchorRecord& anchor) {
  Json object = {{"stream", to_hex(anchor.stream)},
                 {"version", anchor.data.attempt.version},
                 {"payload", to_json(anchor.data)}};
  if (anchor.was_read_back) object["read_back"] = true;
  return make_json_frame(FrameKind::kAnchor, object);
}

AnchorRecord parse_anchor_record(Bytes frame, std::uint64_t version, std::string_view what) {
  const Json object = parse_json_frame(frame, FrameKind::kAnchor, what);
  const JsonFields fields(object, what);
  return {fields.hex("stream"), take_data_ref(fields, version, true, what),
          fields.has("read_back")};
}

Buffer make_record(const Index& index) {
  return make_json_frame(FrameKind::kIndex, {{"newest", index.newest}, {"anchors", index.anchors}});
}

Index parse_index(Bytes frame, std::string_view what) {
  const Json object = parse_json_frame(frame, FrameKind::kIndex, what);
  const JsonFields fields(object, what);
  return {std::min(fields.number("newest"), kLastVersion), fields.numbers("anchors")};
}

// In binary, since a worker that is a few versions behind downloads all of it.
Buffer make_record(const SpanList& list) {
  Buffer body;
  put_fixed(body, list.stream);
  put_varint(body, list.version);
  put_fixed(body, list.checksum);
  put_varint(body, list.spans.size());
  for (const DataRef& span : list.spans) {
    put_varint(body, span.from.value());
    put_varint(body, span.attempt.version);
    put_fixed(body, span.attempt.id);
    put_varint(body, span.table_bytes);
    put_fixed(body, span.table_checksum);
    put_varint(body, span.bytes);
  }
  return make_frame(FrameKind::kSpanList, body);
}

SpanList parse_span_list(Bytes frame, std::string_view what) {
  constexpr std::uint64_t kLeastEntryBytes = 20;
  WireReader reader(only_frame(frame, FrameKind::kSpanList, what).body, what);
  SpanList list{reader.fixed<std::uint64_t>(), reader.varint(kLastVersion),
                reader.fixed<std::uint64_t>()};
  list.spans.resize(reader.count(kLeastEntryBytes));
  for (DataRef& span : list.spans) {
    const std::uint64_t from = reader.varint(list.version);
    span = {{reader.varint(list.version), true, reader.fixed<std::uint64_t>()},
            reader.varint(limits::kTableBytes),
            reader.fixed<std::uint64_t>(),
            reader.varint(),
            from};
    if (span.attempt.version < from + 2) reader.reject("a span has fewer than two versions");
  }
  reader.expect_end();
  return list;
}

Buffer make_record(const FileList& files) {
  Json object = Json::object();
  for (const auto& [name, ref] : files) {
    object[name] = to_json(ref.object);
    object[name]["content"] = ref.content_hash;
    object[name]["content_bytes"] = ref.content_bytes;
  }
  return make_json_frame(FrameKind::kFileList, object);
}

FileList parse_file_list(Bytes frame, std::string_view what) {
  const Json object = parse_json_frame(frame, FrameKind::kFileList, what);
  if (object.size() > limits::kSideFiles) fail_damaged(what, "it lists too many files");
  FileList files;
  for (const auto& entry : object.items()) {
    if (!is_side_file_name(entry.key())) {
      fail_damaged(what, fmt::format("it names {}, which is outside a mirror or not a side file",
                                     quote(entry.key())));
    }
    const JsonFields fields(entry.value(), what);
    files[entry.key()] = {take_meta_ref(entry.value(), what), take_hash(fields, "content", what),
                          std::min(fields.number("content_bytes"), limits::kSideFileBytes)};
  }
  return files;
}

Buffer make_epoch_record(std::uint64_t epoch) {
  return make_json_frame(FrameKind::kEpoch, {{"epoch", epoch}});
}

Buffer make_side_file_frame(Bytes content) {
  Buffer scratch;
  return make_frame(FrameKind::kFile, compress(content, Content::kText, scratch));
}

Buffer parse_side_file_frame(Bytes frame, std::uint64_t most_bytes, std::string_view what) {
  const Bytes packed = only_frame(frame, FrameKind::kFile, what).body;
  const std::uint64_t bytes = decompressed_bytes(packed, what);
  if (bytes > most_bytes) {
    fail<UnsupportedError>("with {}, the side files pass the limit of {} bytes.", what,
                           limits::kSideFileBytes);
  }
  Buffer content(bytes);
  decompress(packed, content, what);
  return content;
}

void require_valid_metadata(std::string_view metadata) {
  if (metadata.size() > limits::kMetadataBytes) {
    fail<std::invalid_argument>("metadata has {} bytes, above the limit of {}", metadata.size(),
                                limits::kMetadataBytes);
  }
  try {
    parse_json_object(metadata, "metadata");
    if (!metadata.starts_with("\xEF") && metadata.find('\0') == std::string_view::npos) return;
  } catch (const CorruptError&) {
    // The caller's mistake, and not damage.
  }
  fail<std::invalid_argument>("metadata must be a JSON object with distinct keys, not {}",
                              quote(metadata));
}

bool is_side_file_name(std::string_view name) {
  static constexpr std::array<std::string_view, 9> kSuffixes = {
      ".json", ".txt", ".model", ".jinja", ".tiktoken", ".py", ".spm", ".vocab", ".md"};
  if (!is_plain_name(name) || !is_utf8(name) || name.starts_with('.') ||
      name.ends_with(".index.json") || name == "trainer_state.json") {
    return false;
  }
  return std::any_of(kSuffixes.begin(), kSuffixes.end(),
                     [&](std::string_view suffix) { return name.ends_with(suffix); });
}

}  // namespace sparsesync
