#pragma once

#include <optional>

#include "backend/host/decoded_tiles.h"
#include "delta/position.h"
#include "delta/tile_source.h"
#include "stream/fetcher.h"

namespace sparsesync {

// What a worker in step does while the next version is being published: it downloads the first
// buckets and decodes them against the live weights, before their table exists. Nothing here is
// trusted. A replay takes a tile's result only if it has the same payload, and checks the digests
// as ever. So no failure here is an error either: if it matters, the replay meets it again.
class EarlyDecoder {
 public:
  EarlyDecoder(Fetcher& fetcher, const Position& position, const Deadline& deadline);

  // As BucketPrefetcher::await_buckets. True if there is something to decode, and false once the
  // wait for the version is over.
  bool await_work(Seconds longest, const Deadline& deadline);
  // Does a little of that. `lock_number` is that of the lock that keeps other calls off the
  // weights.
  void decode_some(Target& weights, const LiveOptions& options, std::uint64_t lock_number,
                   CallContext& context);
  // Drops the results, and decodes no more.
  void give_up();
  // Once the wait is over, for StreamReader::expect_next.
  ObjectReader::Answers take_answers() { return std::exchange(answers_, {}); }
  // Ends the downloading.
  void stop_fetching(const Deadline& deadline) { prefetcher_.stop_fetching(deadline); }

  // Null unless the results are for weights that lie as these do.
  DecodedTiles* results_for(const TensorMap& live, Seconds now);

 private:
  [[nodiscard]] bool suits(const TensorMap& live) const;
  void add_buckets(std::size_t count);
  void decode_tiles(CallContext& context);
  std::vector<Chunk> next_tiles(std::size_t most);

  Fetcher& fetcher_;
  ManifestPtr tip_;
  ObjectReader::Answers answers_;
  std::shared_ptr<Payloads> payloads_;
  Chain chain_;
  std::size_t buckets_ = 0;
  bool has_work_ = false;
  bool has_given_up_ = false;
  std::unique_ptr<LiveWeights> live_;  // Good until another call has had the weights.
  std::uint64_t last_lock_number_ = 0;
  TilePlace next_;
  DecodedTiles results_;
  std::uint64_t patch_bytes_ = 0;
  BucketPrefetcher prefetcher_;
};

}  // namespace sparsesync
