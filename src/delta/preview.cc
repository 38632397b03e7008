#include "delta/preview.h"

#include <utility>

#include "tensor/patch.h"

namespace sparsesync {
namespace {

constexpr std::size_t kTilesPerThread = 64;
constexpr Seconds kFreshTime{1};

}  // namespace

Preview::Preview(std::shared_ptr<const Schema> schema)
    : payloads_(std::make_shared<Payloads>(std::move(schema), std::make_shared<const Table>())),
      chain_(chain_of({payloads_}, nullptr)) {}

void Preview::add_bucket(const SharedBytes& bucket) {
  constexpr std::string_view kWhat = "a bucket that came early";
  payloads_->add_bucket(bucket, ref_of_lone_bucket(bucket.bytes, *chain_.schema, kWhat), kWhat);
  payloads_->sort();
  ++buckets_;
}

// Encoders mostly go through the tensors in order, so a tile before the last payload is complete.
std::vector<Chunk> Preview::next_tiles(const Staged& staged, std::size_t most) {
  std::vector<Chunk> tiles;
  if (payloads_->all().empty()) return tiles;
  const Place last(payloads_->all().back().tensor, payloads_->all().back().tile);
  const std::vector<std::size_t>& tensors = staged.tensors();
  for (auto tensor = std::lower_bound(tensors.begin(), tensors.end(), next_.first);
       tensor != tensors.end(); ++tensor) {
    // A device decodes a whole delta in less time than the host takes to fetch its cells.
    if (!staged.owns(*tensor) || replaying_device(staged.layout(), *tensor) != nullptr) continue;
    next_ = std::max(next_, Place(*tensor, 0));
    const TileGrid grid(chain_.schema->cells(*tensor));
    for (; next_.second < grid.count(); ++next_.second) {
      if (next_ > last || tiles.size() == most) return tiles;
      tiles.push_back({.tensor = *tensor, .tile = next_.second, .box = grid.tile(next_.second)});
    }
  }
  return tiles;
}

bool Preview::decode_some(const Staged& staged, Work& work) {
  if (results_.empty()) shards_ = staged.layout().source().shards();
  if (patch_bytes_ > staged.budget_bytes()) return false;
  work.deadline.check("verifying the update");
  const std::vector<Chunk> tiles = next_tiles(staged, kTilesPerThread * work.pool.size());
  const Seconds read_at = work.deadline.runtime().now();
  std::vector<TilePatch> patches(tiles.size());
  work.pool.run(tiles.size(), [&](std::size_t i) {
    patches[i] = make_tile_patch(chain_, staged.layout(), tiles[i]);
  });
  for (std::size_t i = 0; i < tiles.size(); ++i) {
    const std::span<const Payload> used = payloads_->at(tiles[i].tensor, tiles[i].tile);
    if (used.size() > 1) continue;
    for (const BlockPatch& patch : patches[i].patches) patch_bytes_ += memory_bytes(patch);
    results_.push_back({{tiles[i].tensor, tiles[i].tile},
                        used.empty() ? nullptr : used[0].bytes.data(),
                        read_at,
                        std::move(patches[i])});
  }
  return !tiles.empty();
}

bool Preview::suits(const Staged& staged) const {
  return &staged.layout().schema() == chain_.schema.get() &&
         (results_.empty() || staged.layout().source().shards() == shards_);
}

std::optional<TilePatch> Preview::take(const Layout& live, Seconds now, const Chain& chain,
                                       const Chunk& tile) {
  const Place place(tile.tensor, tile.tile);
  const auto result = std::partition_point(results_.begin(), results_.end(),
                                           [&](const Result& one) { return one.place < place; });
  if (result == results_.end() || result->place != place) return std::nullopt;
  std::optional<TilePatch> patch = std::exchange(result->patch, std::nullopt);
  const Start start = chain.starts[tile.tensor];
  if (start.origin != Origin::kLive) return std::nullopt;
  std::size_t payloads = 0;
  for (std::size_t delta = start.first_delta; delta < chain.deltas.size(); ++delta) {
    for (const Payload& payload : chain.deltas[delta]->at(tile.tensor, tile.tile)) {
      if (++payloads > 1 || payload.bytes.data() != result->payload) return std::nullopt;
    }
  }
  if (payloads == 0 && result->payload != nullptr) return std::nullopt;
  if (!patch || now - result->read_at <= kFreshTime) return patch;
  thread_local Buffer scratch;
  const Sum sum = BoxSums(live.schema()[tile.tensor], tile.box)
                      .of_cells(live.read(tile.tensor, tile.box, scratch));
  if (sum != patch->live_sum) return std::nullopt;
  return patch;
}

}  // namespace sparsesync
