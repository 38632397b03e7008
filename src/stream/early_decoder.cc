#include "stream/early_decoder.h"

#include <utility>

#include "backend/host/tile_patch.h"
#include "format/keys.h"
#include "sparsesync/error.h"
#include "stream/await.h"
#include "tensor/patch.h"

namespace sparsesync {
namespace {

constexpr std::size_t kTilesPerThread = 64;

}  // namespace

EarlyDecoder::EarlyDecoder(Fetcher& fetcher, const Position& position, const Deadline& deadline)
    : fetcher_(fetcher),
      tip_(position.manifest),
      payloads_(std::make_shared<Payloads>(position.schema, std::make_shared<const Table>())),
      chain_(chain_of({payloads_}, nullptr)),
      prefetcher_(fetcher.reader().store(), *position.manifest, fetcher,
                  fetcher.reader().round_trip(), deadline) {}

bool EarlyDecoder::await_work(Seconds longest, const Deadline& deadline) {
  // From far away, the look for the version takes long enough to go on decoding meanwhile.
  const auto look = [this](const Deadline& lane) {
    StreamReader& reader = fetcher_.reader();
    answers_ = reader.round_trip() > kNearRoundTrip ? reader.ask_for_next(*tip_, lane)
                                                    : ObjectReader::Answers();
  };
  do {
    const std::size_t least = has_given_up_ ? SIZE_MAX : has_work_ ? 0 : buckets_ + 1;
    const std::optional<std::size_t> count =
        prefetcher_.await_buckets(least, longest, look, deadline);
    if (!count) return false;
    add_buckets(*count);
  } while (!has_work_);
  return true;
}

void EarlyDecoder::add_buckets(std::size_t count) {
  constexpr std::string_view kWhat = "a bucket that came early";
  try {
    for (; buckets_ < count; ++buckets_) {
      const auto bucket = fetcher_.find_early(keys::bucket(prefetcher_.attempt(), 0, buckets_));
      if (!bucket) return give_up();  // Another thread has used it.
      payloads_->add_bucket(*bucket, ref_of_lone_bucket(bucket->bytes, *chain_.schema, kWhat),
                            kWhat);
      has_work_ = true;
    }
    payloads_->sort();
  } catch (const Error&) {
    give_up();
  }
}

void EarlyDecoder::give_up() {
  has_given_up_ = true;
  has_work_ = false;
  results_.tiles.clear();
}

void EarlyDecoder::decode_some(Target& weights, const LiveOptions& options,
                               std::uint64_t lock_number, CallContext& context) {
  try {
    if (std::exchange(last_lock_number_, lock_number) + 1 != lock_number || !live_) {
      refresh_for(weights, *chain_.schema);
      auto live = std::make_unique<LiveWeights>(weights, chain_.schema, options);
      if (live_ && !suits(live->map())) return give_up();
      live_ = std::move(live);
    }
    decode_tiles(context);
  } catch (const Error&) {
    give_up();
  }
}

void EarlyDecoder::decode_tiles(CallContext& context) {
  context.deadline.check("verifying the update");
  const bool has_room = patch_bytes_ <= live_->patch_budget_bytes();
  const std::vector<Chunk> tiles = next_tiles(has_room ? kTilesPerThread * context.pool.size() : 0);
  has_work_ = !tiles.empty();
  const Seconds read_at = context.deadline.runtime().now();
  std::vector<TilePatch> patches(tiles.size());
  context.pool.run(tiles.size(), [&](std::size_t i) {
    patches[i] = make_tile_patch(chain_, live_->map(), tiles[i]);
  });
  for (std::size_t i = 0; i < tiles.size(); ++i) {
    const std::span<const Payload> used = payloads_->at(tiles[i].tensor, tiles[i].tile);

    for (const BlockPatch& patch : patches[i].patches) patch_bytes_ += memory_bytes(patch);
    results_.tiles.push_back({{tiles[i].tensor, tiles[i].tile},
                              used.empty() ? Bytes() : used[0].bytes,
                              read_at,
                              std::move(patches[i])});
  }
}

// Encoders mostly go through the tensors in order, so a tile before the last payload is complete.
std::vector<Chunk> EarlyDecoder::next_tiles(std::size_t most) {
  std::vector<Chunk> tiles;
  if (payloads_->all().empty()) return tiles;
  const TilePlace last{payloads_->all().back().tensor, payloads_->all().back().tile};
  for (std::size_t tensor = next_.tensor; tensor <= last.tensor; ++tensor) {
    // A device decodes a whole delta in less time than the host takes to fetch its cells.
    if (!live_->owns(tensor) || replaying_device(live_->map(), tensor) != nullptr) continue;
    next_ = std::max(next_, TilePlace{tensor, 0});
    const TileGrid grid(chain_.schema->cells(tensor));
    for (; next_.tile < grid.count(); ++next_.tile) {
      if (next_ > last || tiles.size() == most) return tiles;
      if (payloads_->at(tensor, next_.tile).size() > 1) continue;
      tiles.push_back({.tensor = tensor, .tile = next_.tile, .box = grid.tile(next_.tile)});
    }
  }
  return tiles;
}

bool EarlyDecoder::suits(const TensorMap& live) const {
  return live_ && live.schema() == *chain_.schema && live.source().shards() == live_->shards();
}

DecodedTiles* EarlyDecoder::results_for(const TensorMap& live, Seconds now) {
  results_.now = now;
  return suits(live) ? &results_ : nullptr;
}

}  // namespace sparsesync
