#pragma once

#include <map>
#include <mutex>
#include <set>

#include "base/spool.h"
#include "format/payloads.h"
#include "stream/bucket_prefetcher.h"
#include "stream/reader.h"

namespace sparsesync {

// Which runs of a delta or an anchor are needed. By default all are.
struct RunFilter {
  std::vector<bool> is_unwanted;  // For each tensor, or empty.
  // Of these tensors, only the runs that touch one of the boxes.
  std::map<std::size_t, std::vector<Box>> boxes;
  // A bucket comes whole or not at all. That is slower, but only whole buckets have a checksum.
  bool takes_whole_buckets = false;

  [[nodiscard]] bool wants(const Run& run) const;
};

// Downloads buckets, or parts of them, and keeps them so that a second try costs nothing.
class Fetcher final : public EarlyBuckets {
 public:
  struct Bucket {
    Attempt attempt;
    std::string key;
    std::string what;
    BucketRef ref;
  };
  using Runs = std::vector<std::pair<Run, SharedBytes>>;

  Fetcher(StreamReader& reader, std::optional<fs::path> spool_folder);

  [[nodiscard]] StreamReader& reader() const { return reader_; }

  // It may return more runs than are wanted. Any thread may call.
  Runs fetch(const Bucket& bucket, const Schema& schema, const RunFilter& filter,
             const Deadline& deadline);
  void keep_only(const std::set<Attempt>& attempts);

  // For buckets that no table names yet, of one attempt at a time. Any thread may call. fetch()
  // uses them, and counts them as downloaded only then.
  bool fetch_early(const Attempt& attempt, const std::string& key,
                   const Deadline& deadline) override;
  std::optional<SharedBytes> find_early(const std::string& key);
  void forget_early_up_to(std::uint64_t version);

 private:
  Runs fetch_whole(const Bucket& bucket, const Schema& schema, const Deadline& deadline);
  Runs fetch_wanted(const Bucket& bucket, const Schema& schema, const RunFilter& filter,
                    const Deadline& deadline);
  SharedBytes get(const Bucket& bucket, ByteRange range, const Deadline& deadline);
  std::optional<SharedBytes> find(const Bucket& bucket, ByteRange range);

  struct Early {
    Attempt attempt;
    Spool spool;
    std::map<std::string, SharedBytes> buckets;
  };
  using Pieces = std::map<std::pair<std::uint64_t, std::uint64_t>, SharedBytes>;

  StreamReader& reader_;
  std::optional<fs::path> spool_folder_;
  std::mutex mutex_;
  Spool spool_;
  std::map<Attempt, std::map<std::string, Pieces>> kept_;
  Early early_;
};

}  // namespace sparsesync
