#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "sparsesync/bytes.h"

// The small objects that describe a stream. docs/format.md defines them.
namespace sparsesync {

inline constexpr std::uint64_t kLastVersion = 999'999'999'999;

// An object that many versions share, named by its content.
struct MetaRef {
  std::string hash;
  std::uint64_t bytes = 0;  // As stored.

  friend bool operator==(const MetaRef&, const MetaRef&) = default;
};

// The name of an object in meta/.
std::string content_hash(Bytes content);

// One try at uploading a delta, an anchor or a span.
struct Attempt {
  std::uint64_t version = 0;
  bool is_side = false;  // An anchor or a span, added beside the version's own data.
  std::uint64_t id = 0;

  friend auto operator<=>(const Attempt&, const Attempt&) = default;
};

// The objects in data/ of a delta, an anchor or a span. A record stores it as "payload".
struct DataRef {
  Attempt attempt;
  std::uint64_t table_bytes = 0;
  std::uint64_t table_checksum = 0;
  std::uint64_t bytes = 0;            // Of the table and the buckets.
  std::optional<std::uint64_t> from;  // The version that it starts from. An anchor has none.
};

enum class VersionKind : std::uint8_t { kDelta, kAnchor, kBase };
std::string_view kind_name(VersionKind kind);

struct Manifest {
  std::uint64_t stream = 0;
  std::uint64_t version = 0;
  std::uint64_t epoch = 0;
  std::uint64_t parent = 0;  // The checksum of the manifest before.
  std::string digest;
  std::string metadata;
  MetaRef schema;
  std::optional<MetaRef> side_files;
  VersionKind kind = VersionKind::kDelta;
  DataRef data;
  std::uint64_t changed = 0;
  std::uint64_t root = 0;          // The newest version up to this one that is not a delta.
  std::uint64_t replay_bytes = 0;  // The cost of the deltas since the root.

  // Of the stored frame.
  std::uint64_t checksum = 0;
  std::uint64_t frame_bytes = 0;

  std::optional<MetaRef> cuts;  // If it was published with a split. The object lies with its data.
  std::optional<double> time;   // Of the commit, in seconds since 1970.
};
using ManifestPtr = std::shared_ptr<const Manifest>;

// The name of the first try at the next delta, if the same writer makes it. Readers can so find its
// buckets before it is committed.
inline Attempt expected_attempt(const Manifest& tip) {
  return {tip.version + 1, false, tip.checksum};
}

struct AnchorRecord {
  std::uint64_t stream = 0;
  DataRef data;
  bool was_read_back = false;  // By its writer, who found it sound.
};

struct Index {
  std::uint64_t newest = 0;
  std::vector<std::uint64_t> anchors;  // Those that have a record.
};

struct SpanList {
  std::uint64_t stream = 0;
  // A manifest at or after the end of every span, which ties the list to one history.
  std::uint64_t version = 0;
  std::uint64_t checksum = 0;
  std::vector<DataRef> spans;
};

// A checkpoint's config and tokenizer, by name.
using SideFiles = std::map<std::string, Buffer>;

// A list of kinds, so that neither optimizer state nor a stray secret travels with the weights.
[[nodiscard]] bool is_side_file_name(std::string_view name);

struct SideFileRef {
  MetaRef object;
  std::string content_hash;
  std::uint64_t content_bytes = 0;
};
using FileList = std::map<std::string, SideFileRef>;

Buffer make_record(const Manifest& manifest);
Buffer make_record(const AnchorRecord& anchor);
Buffer make_record(const Index& index);
Buffer make_record(const SpanList& list);
Buffer make_record(const FileList& files);
Buffer make_epoch_record(std::uint64_t epoch);

// Each throws CorruptError for a record that is damaged or out of place.
Manifest parse_manifest(Bytes frame, std::uint64_t version, std::string_view what);
AnchorRecord parse_anchor_record(Bytes frame, std::uint64_t version, std::string_view what);
Index parse_index(Bytes frame, std::string_view what);
SpanList parse_span_list(Bytes frame, std::string_view what);
FileList parse_file_list(Bytes frame, std::string_view what);

Buffer make_side_file_frame(Bytes content);
Buffer parse_side_file_frame(Bytes frame, std::uint64_t most_bytes, std::string_view what);

// Throws std::invalid_argument unless the text is a JSON object within the limit.
void require_valid_metadata(std::string_view metadata);

}  // namespace sparsesync
