#include "backend/host/decoded_tiles.h"

#include <algorithm>
#include <utility>

#include "base/thread_scratch.h"

namespace sparsesync {
namespace {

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

std::optional<TilePatch> DecodedTiles::take(const Chain& chain, const TensorMap& live,
                                            const Chunk& tile) {
  const TilePlace place{tile.tensor, tile.tile};
  const auto found = std::ranges::lower_bound(tiles, place, {}, &Tile::place);
  if (found == tiles.end() || found->place != place) return std::nullopt;
  std::optional<TilePatch> patch = std::exchange(found->patch, std::nullopt);
  if (!patch || !is_all_of_chain(found->payload, chain, tile)) return std::nullopt;
  if (now - found->read_at <= kFreshTime) return patch;
  thread_local auto& scratch = make_thread_scratch<Buffer>();
  const Sum sum = BoxSums(live.schema()[tile.tensor], tile.box)
                      .of_cells(live.read(tile.tensor, tile.box, scratch));
  if (sum != patch->live_sum) return std::nullopt;
  return patch;
}

}  // namespace sparsesync
