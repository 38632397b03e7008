#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "format/table.h"
#include "tensor/chunks.h"
#include "tensor/cuts.h"

// A bucket is a directory frame, and then a frame of the runs that it lists.
namespace sparsesync {

inline constexpr std::size_t kFramesInBucket = 2;

// Chunks of one shard.
struct Run {
  std::size_t tensor = 0;
  std::optional<Box> box;    // Absent for the whole tensor.
  std::uint64_t offset = 0;  // In the bucket.
  std::uint64_t bytes = 0;
  std::uint64_t changed = 0;
};

struct Directory {
  std::uint64_t runs_checksum = 0;
  std::vector<Run> runs;
};

Directory parse_directory(Bytes frame, const BucketRef& bucket, const Schema& schema,
                          std::string_view what);
// Verifies both frames of a whole bucket.
Directory parse_bucket(Bytes bytes, const BucketRef& bucket, const Schema& schema,
                       std::string_view what);

// What a table would say of the bucket, as far as the bucket itself shows it.
BucketRef ref_of_lone_bucket(Bytes bytes, const Schema& schema, std::string_view what);

using BucketSink = std::function<void(Buffer bucket)>;

// As a bucket size: small buckets first, so that the next stage starts early, and then each an
// eighth of all before it, so that few requests are made and the last is a small part of the whole.
inline constexpr std::uint64_t kGrowingBuckets = 0;
inline constexpr std::uint64_t kFirstBucketBytes = 256 * limits::kKiB;
inline constexpr std::uint64_t kGrownBucketBytes = 8 * limits::kMiB;

// Packs chunks into buckets. A bucket passes `bucket_bytes` only if it has a single chunk.
class BucketBuilder {
 public:
  BucketBuilder(const Schema& schema, std::uint64_t writer, std::uint64_t bucket_bytes,
                BucketSink sink, const Cuts* cuts = nullptr);

  // The chunks of a part come together, and in order.
  void add(const Part& part, std::uint64_t tile, Bytes payload, std::uint64_t changed);
  std::vector<BucketRef> finish();

 private:
  [[nodiscard]] std::uint64_t limit_bytes() const;
  void order_runs_by_cut();
  void flush();

  const Schema& schema_;
  std::uint64_t writer_;
  std::uint64_t bucket_bytes_;
  std::uint64_t flushed_bytes_ = 0;
  BucketSink sink_;
  const Cuts* cuts_;
  std::vector<BucketRef> buckets_;
  std::vector<Run> runs_;
  Buffer chunks_;
  std::uint64_t directory_bound_ = 0;
  Box run_box_;
  std::uint64_t next_tile_ = 0;
};

}  // namespace sparsesync
