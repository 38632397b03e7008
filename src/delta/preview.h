#pragma once

#include <deque>
#include <optional>

#include "backend/host/tile_patch.h"
#include "delta/staged.h"

namespace sparsesync {

// Decodes a delta's first buckets against the live weights before its table exists. Nothing here is
// trusted: a replay takes a tile's result only if it has the very same payload, and checks the
// digests as ever.
class Preview {
 public:
  explicit Preview(std::shared_ptr<const Schema> schema);

  [[nodiscard]] std::size_t buckets() const { return buckets_; }
  // Throws CorruptError, and is then of no more use.
  void add_bucket(const SharedBytes& bucket);
  // Does a little of what the buckets allow, and returns whether more is left. `staged` tells how
  // to read the weights.
  bool decode_some(const Staged& staged, Work& work);

  // Whether the results are for weights that lie as these do.
  [[nodiscard]] bool suits(const Staged& staged) const;
  // Gives each result once. Threads may call at once, for different tiles. A tile that was read
  // more than a second before `now` is read again, since an engine may have written to it
  // meanwhile.
  std::optional<TilePatch> take(const Layout& live, Seconds now, const Chain& chain,
                                const Chunk& tile);

 private:
  using Place = std::pair<std::size_t, std::uint64_t>;  // A tensor and a tile.
  struct Result {
    Place place;
    const std::uint8_t* payload = nullptr;
    Seconds read_at{0};
    std::optional<TilePatch> patch;
  };

  std::vector<Chunk> next_tiles(const Staged& staged, std::size_t most);

  std::shared_ptr<Payloads> payloads_;
  Chain chain_;
  std::size_t buckets_ = 0;
  std::vector<ShardInfo> shards_;
  Place next_;
  std::deque<Result> results_;
  std::uint64_t patch_bytes_ = 0;
};

}  // namespace sparsesync
