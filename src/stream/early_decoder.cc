#include "stream/early_decoder.h"

#include <utility>

#include "backend/host/tile_patch.h"
#include "format/keys.h"
#include "sparsesync/error.h"
#include "tensor/patch.h"

namespace sparsesync {
namespace {

constexpr std::size_t kTilesPerThread = 64;
constexpr Seconds kFreshTime{1};

// Whether `payload`, which may be empty, is all that the chain does to the live tile.
bool is_all_of_chain(Bytes payload, const Chain& chain, const Chunk& tile) {
  const Start start = chain.starts[tile.tensor];
  if (start.origin != Origin::kLive) return false;
  std::size_t count = 0;
  for (std::size_t delta = start.first_delta; delta < chain.deltas.size(); ++delta) {
    for (const Payload& one : chain.deltas[delta]->at(tile.tensor, tile.tile)) {
      if (++count > 1 || !std::ranges::equal(one.bytes, payload)) return false;
    }
  }
  return count == 1 || payload.empty();
}

}  // namespace

EarlyDecoder::EarlyDecoder(Fetcher& fetcher, const Position& position, const Deadline& deadline)
    : fetcher_(fetcher),
      payloads_(std::make_shared<Payloads>(position.schema, std::make_shared<const Table>())),
      chain_(chain_of({payloads_}, nullptr)),
      prefetcher_(fetcher.reader().store(), *position.manifest, fetcher, deadline) {}

bool EarlyDecoder::await_work(Seconds longest, const Deadline& deadline) {
  do {
    const std::size_t least = has_given_up_ ? SIZE_MAX : has_work_ ? 0 : buckets_ + 1;
    const std::optional<std::size_t> count = prefetcher_.await_buckets(least, longest, deadline);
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
  results_.clear();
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
    if (used.size() > 1) continue;
    for (const BlockPatch& patch : patches[i].patches) patch_bytes_ += memory_bytes(patch);
    results_.push_back({{tiles[i].tensor, tiles[i].tile},
                        used.empty() ? Bytes() : used[0].bytes,
                        read_at,
                        std::move(patches[i])});
  }
}

// Encoders mostly go through the tensors in order, so a tile before the last payload is complete.
std::vector<Chunk> EarlyDecoder::next_tiles(std::size_t most) {
  std::vector<Chunk> tiles;
  if (payloads_->all().empty()) return tiles;
  const Place last(payloads_->all().back().tensor, payloads_->all().back().tile);
  for (std::size_t tensor = next_.first; tensor <= last.first; ++tensor) {
    // A device decodes a whole delta in less time than the host takes to fetch its cells.
    if (!live_->owns(tensor) || replaying_device(live_->map(), tensor) != nullptr) continue;
    next_ = std::max(next_, Place(tensor, 0));
    const TileGrid grid(chain_.schema->cells(tensor));
    for (; next_.second < grid.count(); ++next_.second) {
      if (next_ > last || tiles.size() == most) return tiles;
      tiles.push_back({.tensor = tensor, .tile = next_.second, .box = grid.tile(next_.second)});
    }
  }
  return tiles;
}

bool EarlyDecoder::suits(const TensorMap& live) const {
  return live_ && live.schema() == *chain_.schema && live.source().shards() == live_->shards();
}

std::optional<TilePatch> EarlyDecoder::take(const TensorMap& live, Seconds now, const Chain& chain,
                                            const Chunk& tile) {
  const Place place(tile.tensor, tile.tile);
  const auto result = std::ranges::lower_bound(results_, place, {}, &Result::place);
  if (result == results_.end() || result->place != place) return std::nullopt;
  std::optional<TilePatch> patch = std::exchange(result->patch, std::nullopt);
  if (!patch || !is_all_of_chain(result->payload, chain, tile)) return std::nullopt;
  if (now - result->read_at <= kFreshTime) return patch;
  thread_local Buffer scratch;
  const Sum sum = BoxSums(live.schema()[tile.tensor], tile.box)
                      .of_cells(live.read(tile.tensor, tile.box, scratch));
  if (sum != patch->live_sum) return std::nullopt;
  return patch;
}

}  // namespace sparsesync
