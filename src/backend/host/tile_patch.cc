#include "backend/host/tile_patch.h"

#include "codec/chunk.h"
#include "sparsesync/error.h"

namespace sparsesync {
namespace {

struct TileScratch {
  Buffer live;
  Buffer replayed;
  Buffer shard;
  Buffer piece;
  DecodedChunk decoded;
  ChangeScan scan;
};

// The payload, if one sparse chunk is all that the chain has for the tile.
const Payload* single_sparse_payload(const Chain& chain, const Chunk& tile) {
  const Start start = chain.starts[tile.tensor];
  if (start.origin != Origin::kLive || start.first_delta + 1 != chain.deltas.size()) return nullptr;
  const std::span<const Payload> payloads = chain.deltas.back()->at(tile.tensor, tile.tile);
  const bool is_single = payloads.size() == 1 && box_of(payloads[0], *chain.schema) == tile.box &&
                         !payloads[0].bytes.empty() &&
                         route_of(payloads[0].bytes) == Route::kSparse;
  return is_single ? payloads.data() : nullptr;
}

void add_patch(TilePatch& result, BlockPatch patch, std::size_t shard, Box box) {
  patch.shard = shard;
  patch.box = std::move(box);
  result.patches.push_back(std::move(patch));
}

void compare_shards(const TensorMap& map, const Chunk& tile, Bytes live, Bytes wanted,
                    TileScratch& scratch, TilePatch& result) {
  const std::size_t width = cell_bytes(map.schema()[tile.tensor].dtype);
  const std::vector<std::size_t>& shards = map.shards(tile.tensor);
  for (const std::size_t shard : shards) {
    std::optional<Box> box = intersect(map.source().shards()[shard].box, tile.box);
    if (!box) continue;
    const Bytes old_cells =
        shards.size() == 1 ? live : map.source().read(shard, *box, scratch.shard);
    Bytes new_cells = wanted;
    if (*box != tile.box) {
      StridedBox(*box, tile.box, width)
          .gather(wanted.data(), room_for(scratch.piece, old_cells.size()));
      new_cells = {scratch.piece.data(), old_cells.size()};
    }
    if (old_cells.data() == new_cells.data()) continue;
    scratch.scan.run({.bytes = width}, old_cells, new_cells);
    if (scratch.scan.changes().count == 0) continue;
    add_patch(result, make_patch(scratch.scan, new_cells), shard, std::move(*box));
  }
}

// A sound payload does not decode against the wrong old values either.
template <typename Decode>
bool decodes(Decode decode) {
  try {
    decode();
    return true;
  } catch (const CorruptError&) {
    return false;
  }
}

// The common case, in which the result's cells are never laid out.
TilePatch patch_from_payload(Bytes payload, const TensorMap& live, const Chunk& tile, Bytes cells,
                             DecodedChunk& decoded) {
  const TensorSpec& tensor = live.schema()[tile.tensor];
  const BoxSums sums(tensor, tile.box);
  // Whichever goes through all the cells comes first. If both do, the sum is last, because what it
  // reads ahead would push the decoder's index out of the cache.
  const bool is_classed = !is_sliceable(payload);
  CachePrefetch ahead = is_classed ? CachePrefetch(cells, 1, 1) : CachePrefetch(cells);
  TilePatch result;
  if (!is_classed) result.live_sum = sums.of_cells(cells, ahead);
  result.decodes = decodes([&] { decode_chunk(tensor.dtype, payload, cells, ahead, decoded); });
  if (is_classed) result.live_sum = sums.of_cells(cells, ahead);
  if (!result.decodes) return result;
  result.new_sum = result.live_sum + sums.of_changes(decoded.changes);
  if (decoded.changes.count == 0) return result;
  add_patch(result, make_sparse_patch(decoded.changes, cell_bytes(tensor.dtype)),
            live.shards(tile.tensor)[0], tile.box);
  return result;
}

}  // namespace

TilePatch make_tile_patch(const Chain& chain, const TensorMap& live, const Chunk& tile) {
  thread_local TileScratch scratch;
  const Bytes cells = live.read(tile.tensor, tile.box, scratch.live);
  const bool is_one_shard = live.shards(tile.tensor).size() == 1;
  if (const Payload* payload = is_one_shard ? single_sparse_payload(chain, tile) : nullptr) {
    return patch_from_payload(payload->bytes, live, tile, cells, scratch.decoded);
  }
  const BoxSums sums(live.schema()[tile.tensor], tile.box);
  TilePatch result{sums.of_cells(cells)};
  Bytes wanted;
  result.decodes = decodes([&] { wanted = chain.replay(tile, cells, scratch.replayed); });
  if (!result.decodes) return result;
  result.new_sum = wanted.data() == cells.data() ? result.live_sum : sums.of_cells(wanted);
  compare_shards(live, tile, cells, wanted, scratch, result);
  return result;
}

}  // namespace sparsesync
