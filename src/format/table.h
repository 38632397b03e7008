#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/wire.h"
#include "format/digest.h"
#include "sparsesync/delta.h"

namespace sparsesync {

struct BucketRef {
  std::uint64_t writer = 0;
  std::uint64_t bytes = 0;
  std::uint64_t directory_bytes = 0;
  std::uint64_t directory_checksum = 0;
  std::uint64_t first_tensor = 0;
  std::uint64_t last_tensor = 0;
};

// A tensor that has no runs of its own, and uses those of an earlier, equal one.
struct Twin {
  std::size_t tensor = 0;
  std::size_t original = 0;
};

// What a delta leads from and to, and which buckets it has.
struct Table {
  Profile profile = Profile::kSmallest;
  std::optional<Hash128> from;  // Absent in an anchor.
  Hash128 to{};
  TensorDigests digests;    // Of the result.
  std::vector<Twin> twins;  // Ascending by tensor.
  std::vector<BucketRef> buckets;

  // The tensor whose runs `tensor` uses, which is mostly itself.
  [[nodiscard]] std::size_t original_of(std::size_t tensor) const;
};

Buffer make_table_frame(const Table& table);
// Throws CorruptError unless the table is sound and belongs to the schema.
Table parse_table_frame(Bytes frame, const Schema& schema, std::string_view what);

void put_bucket_ref(Buffer& out, const BucketRef& bucket);
BucketRef take_bucket_ref(WireReader& reader, const Schema& schema);

void put_schema(Buffer& out, const Schema& schema);
Schema take_schema(WireReader& reader);
Buffer make_schema_frame(const Schema& schema);
Schema parse_schema_frame(Bytes frame, std::string_view what);

}  // namespace sparsesync
