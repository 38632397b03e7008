#include "format/bucket.h"

#include "format/frame.h"
#include "tensor/box.h"

namespace sparsesync {
namespace {

// Upper bounds on what surrounds the payloads.
constexpr std::uint64_t kBucketOverheadBytes = 2 * kFrameOverheadBytes + 16;
constexpr std::uint64_t kChunkOverheadBytes = 10;

std::uint64_t entry_bound_bytes(const Box& box) {
  return 16 + 12 * box.extent.size();
}

}  // namespace

Directory parse_directory(Bytes frame, const BucketRef& bucket, const Schema& schema,
                          std::string_view what) {
  const Frame checked = only_frame(frame, FrameKind::kDirectory, what);
  WireReader reader(checked.body, what);
  if (checked.checksum != bucket.directory_checksum) reader.reject("it belongs to another delta");
  Directory directory{reader.fixed<std::uint64_t>()};
  std::uint64_t offset = frame.size() + kFrameHeaderBytes;
  for (std::uint64_t left = reader.count(3); left > 0; --left) {
    Run& run = directory.runs.emplace_back();
    const std::uint64_t tagged = reader.varint();
    run.tensor = tagged / 2;
    if (run.tensor < bucket.first_tensor || run.tensor > bucket.last_tensor) {
      reader.reject("a run names a tensor that is out of range");
    }
    if (tagged % 2 == 1) run.box = take_box(reader, whole_box(schema.cells(run.tensor)));
    run.offset = offset;
    run.bytes = reader.varint(bucket.bytes);
    run.changed = reader.varint(limits::kTensorElements);
    offset += run.bytes;
  }
  reader.expect_end();
  if (offset + kFrameOverheadBytes - kFrameHeaderBytes != bucket.bytes) {
    reader.reject("its runs do not fill it");
  }
  return directory;
}

Directory parse_bucket(Bytes bytes, const BucketRef& bucket, const Schema& schema,
                       std::string_view what) {
  WireReader reader(bytes, what);
  const Bytes first = reader.bytes(bucket.directory_bytes);
  const Bytes second = reader.bytes(bucket.bytes - bucket.directory_bytes);
  reader.expect_end();
  Directory directory = parse_directory(first, bucket, schema, what);
  if (only_frame(second, FrameKind::kRuns, what).checksum != directory.runs_checksum) {
    reader.reject("its runs belong to another bucket");
  }
  return directory;
}

BucketRef ref_of_lone_bucket(Bytes bytes, const Schema& schema, std::string_view what) {
  if (schema.size() == 0) fail_damaged(what, "there is no tensor for it");
  Bytes rest = bytes;
  const Frame directory = take_frame(rest, FrameKind::kDirectory, what);
  return {.bytes = bytes.size(),
          .directory_bytes = bytes.size() - rest.size(),
          .directory_checksum = directory.checksum,
          .last_tensor = schema.size() - 1};
}

BucketBuilder::BucketBuilder(const Schema& schema, std::uint64_t writer, std::uint64_t bucket_bytes,
                             BucketSink sink, const Cuts* cuts)
    : schema_(schema),
      writer_(writer),
      bucket_bytes_(bucket_bytes),
      sink_(std::move(sink)),
      cuts_(cuts) {
  // Growing would touch fresh pages twice over, which shows beside so fast a scan.
  chunks_.reserve(std::min(schema.dense_bytes(), kGrownBucketBytes));
}

std::uint64_t BucketBuilder::limit_bytes() const {
  if (bucket_bytes_ != kGrowingBuckets) return bucket_bytes_;
  return std::clamp(flushed_bytes_ / 8, kFirstBucketBytes, kGrownBucketBytes);
}

void BucketBuilder::add(const Part& part, std::uint64_t tile, Bytes payload,
                        std::uint64_t changed) {
  const std::uint64_t growth = payload.size() + kChunkOverheadBytes + entry_bound_bytes(part.box);
  if (kBucketOverheadBytes + directory_bound_ + chunks_.size() + growth > limit_bytes()) flush();
  if (runs_.empty() || runs_.back().tensor != part.tensor || run_box_ != part.box) {
    Run& run = runs_.emplace_back(Run{part.tensor});
    if (part.box.extent != schema_.cells(part.tensor)) run.box = part.box;
    run.offset = chunks_.size();
    run_box_ = part.box;
    next_tile_ = 0;
    directory_bound_ += entry_bound_bytes(part.box);
  }
  put_varint(chunks_, tile - next_tile_);
  put_sized(chunks_, payload);
  next_tile_ = tile + 1;
  runs_.back().bytes = chunks_.size() - runs_.back().offset;
  runs_.back().changed += changed;
}

std::vector<BucketRef> BucketBuilder::finish() {
  flush();
  return std::move(buckets_);
}

// What one rank of a split worker needs then lies together, and takes a single request.
void BucketBuilder::order_runs_by_cut() {
  std::ranges::stable_sort(runs_, {}, [&](const Run& run) {
    const CutGrid* grid = cuts_->grid(run.tensor);
    return grid != nullptr ? grid->place_of(run.box.value()) : -1;
  });
  Buffer ordered;
  ordered.reserve(chunks_.size());
  for (const Run& run : runs_) put_bytes(ordered, Bytes(chunks_).subspan(run.offset, run.bytes));
  std::ranges::copy(ordered, chunks_.begin());
}

void BucketBuilder::flush() {
  if (runs_.empty()) return;
  if (cuts_ != nullptr) order_runs_by_cut();
  BucketRef ref{.writer = writer_, .first_tensor = UINT64_MAX};
  Buffer directory(sizeof(std::uint64_t));
  put_varint(directory, runs_.size());
  for (const Run& run : runs_) {
    put_varint(directory, 2 * run.tensor + (run.box ? 1 : 0));
    if (run.box) put_box(directory, *run.box);
    put_varint(directory, run.bytes);
    put_varint(directory, run.changed);
    ref.first_tensor = std::min<std::uint64_t>(ref.first_tensor, run.tensor);
    ref.last_tensor = std::max<std::uint64_t>(ref.last_tensor, run.tensor);
  }
  ref.directory_bytes = directory.size() + kFrameOverheadBytes;
  ref.bytes = ref.directory_bytes + chunks_.size() + kFrameOverheadBytes;
  // The runs go in first, because the directory starts with their checksum.
  Buffer bucket(ref.directory_bytes);
  store(directory.data(), 0, put_frame(bucket, FrameKind::kRuns, chunks_));
  directory = make_frame(FrameKind::kDirectory, directory);
  ref.directory_checksum = checksum_of(directory);
  std::copy(directory.begin(), directory.end(), bucket.begin());
  buckets_.push_back(ref);
  flushed_bytes_ += ref.bytes;
  runs_.clear();
  chunks_.clear();
  directory_bound_ = 0;
  sink_(std::move(bucket));
}

}  // namespace sparsesync
