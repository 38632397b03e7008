#include "format/table.h"

#include <algorithm>

#include "base/bounds.h"
#include "base/compress.h"
#include "base/fail.h"
#include "format/frame.h"
#include "tensor/dtype.h"

namespace sparsesync {
namespace {

constexpr std::uint64_t kSmallestBucketRefBytes = 13;

void require_within(std::uint64_t bytes, std::uint64_t limit, std::string_view what,
                    std::string_view remedy) {
  if (bytes <= limit) return;
  fail<UnsupportedError>("{} takes {} bytes, above the limit of {}. {}", what, bytes, limit,
                         remedy);
}

void take_twins(WireReader& reader, const Schema& schema, Table& table) {
  for (std::uint64_t left = reader.count(2); left > 0; --left) {
    const Twin twin{reader.varint(), reader.varint()};
    if (twin.tensor >= schema.size() || twin.original >= twin.tensor ||
        (!table.twins.empty() && twin.tensor <= table.twins.back().tensor) ||
        table.original_of(twin.original) != twin.original ||
        !are_alike(schema[twin.tensor], schema[twin.original])) {
      reader.reject("it pairs tensors that cannot be twins");
    }
    table.twins.push_back(twin);
  }
}

}  // namespace

std::size_t Table::original_of(std::size_t tensor) const {
  const auto twin = std::partition_point(twins.begin(), twins.end(),
                                         [&](const Twin& entry) { return entry.tensor < tensor; });
  return twin != twins.end() && twin->tensor == tensor ? twin->original : tensor;
}

Buffer make_table_frame(const Table& table) {
  Buffer body{static_cast<std::uint8_t>(table.profile),
              static_cast<std::uint8_t>(table.from ? 1 : 0)};
  if (table.from) put_fixed(body, *table.from);
  put_fixed(body, table.to);
  for (const std::uint64_t digest : table.digests) put_fixed(body, digest);
  put_varint(body, table.twins.size());
  for (const Twin& twin : table.twins) {
    put_varint(body, twin.tensor);
    put_varint(body, twin.original);
  }
  put_varint(body, table.buckets.size());
  for (const BucketRef& bucket : table.buckets) put_bucket_ref(body, bucket);
  require_within(body.size() + kFrameOverheadBytes, limits::kTableBytes, "the list of buckets",
                 "Raise bucket_bytes.");
  return make_frame(FrameKind::kTable, body);
}

Table parse_table_frame(Bytes frame, const Schema& schema, std::string_view what) {
  WireReader reader(only_frame(frame, FrameKind::kTable, what).body, what);
  Table table;
  table.profile = static_cast<Profile>(reader.varint(1));
  if (reader.varint(1) == 1) table.from = reader.fixed<Hash128>();
  table.to = reader.fixed<Hash128>();
  table.digests.resize(schema.size());
  for (std::uint64_t& digest : table.digests) digest = reader.fixed<std::uint64_t>();
  if (model_digest(schema, table.digests) != table.to) {
    reader.reject("its digests do not go with its names and shapes");
  }
  take_twins(reader, schema, table);
  table.buckets.resize(reader.count(kSmallestBucketRefBytes));
  for (BucketRef& bucket : table.buckets) bucket = take_bucket_ref(reader, schema);
  reader.expect_end();
  return table;
}

void put_bucket_ref(Buffer& out, const BucketRef& bucket) {
  put_varint(out, bucket.writer);
  put_varint(out, bucket.bytes);
  put_varint(out, bucket.directory_bytes);
  put_fixed(out, bucket.directory_checksum);
  put_varint(out, bucket.first_tensor);
  put_varint(out, bucket.last_tensor);
}

BucketRef take_bucket_ref(WireReader& reader, const Schema& schema) {
  BucketRef bucket;
  bucket.writer = reader.varint(UINT32_MAX);
  bucket.bytes = reader.varint(limits::kBucketBytes);
  bucket.directory_bytes = reader.varint(bucket.bytes);
  bucket.directory_checksum = reader.fixed<std::uint64_t>();
  bucket.first_tensor = reader.varint();
  bucket.last_tensor = reader.varint();
  if (bucket.first_tensor > bucket.last_tensor || bucket.last_tensor >= schema.size() ||
      bucket.bytes - bucket.directory_bytes < kFrameOverheadBytes) {
    reader.reject("a bucket's entry is out of range");
  }
  return bucket;
}

void put_schema(Buffer& out, const Schema& schema) {
  put_varint(out, schema.size());
  for (const TensorSpec& tensor : schema.tensors()) {
    put_sized(out, bytes_of(tensor.name));
    put_varint(out, static_cast<std::uint64_t>(tensor.dtype));
    put_varint(out, tensor.shape.size());
    for (const std::int64_t size : tensor.shape) put_varint(out, static_cast<std::uint64_t>(size));
  }
}

Schema take_schema(WireReader& reader) {
  const std::uint64_t count = reader.count(3);
  require_tensor_count(count);
  std::vector<TensorSpec> tensors;
  while (tensors.size() < count) {
    TensorSpec tensor{std::string(text_of(reader.sized())),
                      static_cast<DType>(reader.varint(kDTypeCount - 1))};
    tensor.shape.resize(reader.varint(limits::kRank));
    for (std::int64_t& size : tensor.shape) {
      size = static_cast<std::int64_t>(reader.varint(limits::kTensorElements));
    }
    require_valid_tensor(tensor.name, tensor.dtype, tensor.shape);
    if ((!tensors.empty() && tensor.name <= tensors.back().name) ||
        checkpoint_name(tensor.name) != tensor.name) {
      reader.reject("its tensor names are not plain and sorted");
    }
    tensors.push_back(std::move(tensor));
  }
  return Schema(std::move(tensors));
}

Buffer make_schema_frame(const Schema& schema) {
  Buffer plain;
  put_schema(plain, schema);
  require_within(plain.size(), limits::kSchemaBytes, "the list of names and shapes",
                 "Use several streams.");
  Buffer scratch;
  return make_frame(FrameKind::kSchema, compress(plain, Content::kText, scratch));
}

Schema parse_schema_frame(Bytes frame, std::string_view what) {
  const Bytes packed = only_frame(frame, FrameKind::kSchema, what).body;
  const std::uint64_t bytes = decompressed_bytes(packed, what);
  require_within(bytes, limits::kSchemaBytes, fmt::format("the list of tensors in {}", what),
                 "It was not written by this release.");
  Buffer plain(bytes);
  decompress(packed, plain, what);
  WireReader reader(plain, what);
  Schema schema = take_schema(reader);
  reader.expect_end();
  return schema;
}

}  // namespace sparsesync
