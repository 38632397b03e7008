#pragma once

#include <optional>
#include <string>
#include <vector>

#include "format/records.h"
#include "format/table.h"

// Where a stream's objects lie in a store.
namespace sparsesync::keys {

inline constexpr const char* kIndex = "index";
inline constexpr const char* kManifests = "manifests";
inline constexpr const char* kAnchors = "anchors";
inline constexpr const char* kEpochs = "epochs";
inline constexpr const char* kData = "data";
inline constexpr const char* kMeta = "meta";
inline constexpr const char* kSpans = "spans";
inline constexpr const char* kSpanList = "spans/list";

// A manifest, an anchor record or an epoch.
std::string numbered(std::string_view folder, std::uint64_t number);
// The reverse.
std::optional<std::uint64_t> number_in(std::string_view folder, std::string_view key);

std::string meta(const MetaRef& ref);

std::string table(const Attempt& attempt);
// It has the form of a bucket's key, so that relays and retention of every release know it.
std::string cuts(const Attempt& attempt);
// `number` counts one writer's buckets, so that writers need not agree on names.
std::string bucket(const Attempt& attempt, std::uint64_t writer, std::uint64_t number);
// In the table's order.
std::vector<std::string> buckets(const Attempt& attempt, const Table& table);
// Absent for a key that is neither a table's nor a bucket's.
std::optional<Attempt> attempt_of(std::string_view key);

// Whether a stream can have an object of this key.
bool is_in_stream(std::string_view key);
bool is_bucket(std::string_view key);
// Of a manifest, an anchor record, a table or a bucket.
std::optional<std::uint64_t> version_of(std::string_view key);

}  // namespace sparsesync::keys
