#include "stream/upload.h"

#include "base/bounds.h"
#include "base/fail.h"
#include "format/frame.h"
#include "stream/objects.h"
#include "stream/reader.h"

namespace sparsesync {
namespace {

constexpr Seconds kTidyingTime{1};

MetaRef upload_meta(Store& store, Bytes frame, const Deadline& deadline) {
  MetaRef ref{content_hash(frame), frame.size()};
  deadline.check("uploading");
  store.put(keys::meta(ref), frame, deadline.for_waiting());
  return ref;
}

}  // namespace

Upload::Upload(Store& store, const Attempt& attempt, const Deadline& deadline, int writer)
    : store_(store),
      clock_(deadline.stopped_by({})),
      attempt_(attempt),
      writer_(static_cast<std::uint64_t>(writer)),
      transfers_(store.parallel_transfers(), deadline) {}

Upload::~Upload() {
  keys_.resize(transfers_.cancel());
  if (is_kept_) return;
  try {
    const Deadline tidying = clock_.afterwards(kTidyingTime);
    for (const std::string& key : keys_) {
      tidying.check("removing an unfinished upload");
      store_.remove(key, tidying);
    }
  } catch (...) {
    // Retention collects what is left.
  }
}

void Upload::put(std::string key, SharedBytes content) {
  keys_.push_back(key);
  transfers_.add(
      [this, key = std::move(key), content = std::move(content)](const Deadline& deadline) {
        deadline.check("uploading");
        store_.put(key, content.bytes, deadline.for_waiting());
      });
}

void Upload::add_bucket(SharedBytes bucket) {
  put(keys::bucket(attempt_, writer_, keys_.size()), std::move(bucket));
}

BucketSink Upload::sink(const Deadline& deadline) {
  return [this, &deadline](Buffer bucket) {
    add_bucket(to_shared(std::move(bucket)));
    const auto ahead = static_cast<std::size_t>(store_.parallel_transfers());
    transfers_.wait(keys_.size() - std::min(keys_.size(), ahead), deadline, "uploading");
  };
}

void Upload::flush(const Deadline& deadline) {
  transfers_.wait(keys_.size(), deadline, "uploading");
}

MetaRef Upload::add_cuts(const CutSums& sums) {
  const SharedBytes object = to_shared(make_cuts_object(sums));
  if (object.bytes.size() > limits::kTableBytes) {
    fail<UnsupportedError>(
        "split makes {} blocks, whose sums pass the limit of {} bytes. Cut fewer ways.",
        sums.sums.size(), limits::kTableBytes);
  }
  put(keys::cuts(attempt_), object);
  return {content_hash(object.bytes), object.bytes.size()};
}

DataRef Upload::finish(const Table& table, const Deadline& deadline) {
  const SharedBytes frame = to_shared(make_table_frame(table));
  put(keys::table(attempt_), frame);
  flush(deadline);
  transfers_.cancel();
  std::uint64_t bytes = frame.bytes.size();
  for (const BucketRef& bucket : table.buckets) bytes += bucket.bytes;
  return {attempt_, frame.bytes.size(), checksum_of(frame.bytes), bytes};
}

MetaRef upload_schema(Store& store, const Schema& schema, const Deadline& deadline) {
  return upload_meta(store, make_schema_frame(schema), deadline);
}

MetaRef upload_side_files(Store& store, const SideFiles& files, FileList list,
                          const Deadline& deadline) {
  for (const auto& [name, content] : files) {
    std::string hash = content_hash(content);
    if (list[name].content_hash == hash) continue;
    list[name] = {upload_meta(store, make_side_file_frame(content), deadline), std::move(hash),
                  content.size()};
  }
  std::uint64_t total_bytes = 0;
  for (const auto& entry : list) total_bytes += entry.second.content_bytes;
  if (list.size() > limits::kSideFiles || total_bytes > limits::kSideFileBytes) {
    fail<UnsupportedError>(
        "with those of earlier versions, the side files pass the limit of {} files or {} bytes. "
        "Publish a full version, which drops the earlier ones.",
        limits::kSideFiles, limits::kSideFileBytes);
  }
  return upload_meta(store, make_record(list), deadline);
}

Index write_index(Store& store, std::uint64_t newest, const Deadline& deadline) {
  Index index{newest, list_numbers(store, keys::kAnchors, deadline)};
  store.put(keys::kIndex, make_record(index), deadline.for_waiting());
  return index;
}

}  // namespace sparsesync
