#pragma once

#include <deque>

#include "base/transfers.h"
#include "stream/fetcher.h"
#include "tensor/tiles.h"

namespace sparsesync {

// Payloads on their way. Buckets are fetched side by side, in the order in which a replay needs
// them, and the payloads grow only within await_more() and finish().
class Download {
 public:
  Download(Fetcher& fetcher, const Deadline& deadline);

  // Comes before the other calls.
  std::shared_ptr<const Payloads> add(const Manifest& manifest, const DataRef& data,
                                      RunFilter filter);

  // As TileSource::await_more. After a bucket that is lost or damaged the payloads get no more,
  // which the digests of a replay then show.
  TilePlace await_more();
  void finish();

 private:
  struct DeltaDownload {
    std::shared_ptr<Payloads> payloads;
    RunFilter filter;
    bool is_in_order = false;  // Its buckets go through the tensors in the schema's order.
  };
  struct BucketDownload {
    DeltaDownload* delta = nullptr;
    Fetcher::Bucket bucket;
    Fetcher::Runs runs;
  };

  [[nodiscard]] std::size_t most_lanes() const;
  [[nodiscard]] std::size_t first_lanes() const;
  void start();
  void unpack_next();
  [[nodiscard]] TilePlace first_incomplete() const;

  Fetcher& fetcher_;
  const Deadline& deadline_;
  std::deque<DeltaDownload> deltas_;
  std::vector<BucketDownload> downloads_;

  std::size_t first_packed_ = 0;
  std::optional<Transfers> transfers_;  // Last, so that its threads end before what they use.
};

std::shared_ptr<const Payloads> download(Fetcher& fetcher, const Manifest& manifest,
                                         const DataRef& data, RunFilter filter,
                                         const Deadline& deadline);

}  // namespace sparsesync
