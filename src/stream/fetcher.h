#pragma once

#include <map>
#include <set>
#include <tuple>

#include "base/spool.h"
#include "delta/payloads.h"
#include "stream/reader.h"

namespace sparsesync {

// Downloads buckets, or parts of them, and keeps them so that a second try costs nothing.
class Fetcher {
 public:
  Fetcher(StreamReader& reader, std::optional<fs::path> spool_folder);

  // The runs of `unwanted` tensors may be left out, and the others then come without a checksum.
  // An empty `unwanted` gets whole, verified buckets.
  std::shared_ptr<const Payloads> fetch(const Manifest& manifest, const PayloadRef& payload,
                                        const std::vector<bool>& unwanted,
                                        const Deadline& deadline);

  void keep_only(const std::set<Attempt>& attempts);

 private:
  struct Bucket {
    Attempt attempt;
    std::string key;
    std::string what;
    BucketRef ref;
  };

  void add_whole(const Bucket& bucket, Payloads& payloads, const Deadline& deadline);
  void add_wanted(const Bucket& bucket, const std::vector<bool>& unwanted, Payloads& payloads,
                  const Deadline& deadline);
  SharedBytes get(const Bucket& bucket, ByteRange range, const Deadline& deadline);
  [[nodiscard]] bool has_whole(const Bucket& bucket);

  using Pieces = std::map<std::pair<std::uint64_t, std::uint64_t>, SharedBytes>;

  StreamReader& reader_;
  std::optional<fs::path> spool_folder_;
  Spool spool_;
  std::map<Attempt, std::map<std::string, Pieces>> kept_;
};

}  // namespace sparsesync
