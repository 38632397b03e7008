#include "backend/host/tile_patch.h"

#include "base/thread_scratch.h"
#include "codec/chunk.h"
#include "sparsesync/error.h"

namespace sparsesync {
namespace {

// Each is compared with all the others.
constexpr std::size_t kMostSparsePayloads = 64;

struct SparsePayload {
  Bytes bytes;
  Box box;
};

struct TileScratch {
  Buffer live;
  Buffer replayed;
  Buffer shard;
  Buffer piece;
  DecodedChunk decoded;
  ChangeScan scan;
};

// What the chain has for a chunk, if that is sparse payloads of one delta which lie within it.
std::optional<std::vector<SparsePayload>> sparse_payloads(const Chain& chain, const Chunk& chunk) {
  const Start start = chain.starts[chunk.tensor];
  if (start.origin != Origin::kLive || start.first_delta + 1 != chain.deltas.size())
    return std::nullopt;
  std::vector<SparsePayload> found;
  for (const Payload& payload : chain.deltas.back()->at(chunk.tensor, chunk.tile)) {
    Box box = box_of(payload, *chain.schema);
    if (!contains(chunk.box, box)) {
      if (intersect(chunk.box, box)) return std::nullopt;
      continue;
    }
    const auto overlaps = [&](const SparsePayload& other) {
      return intersect(other.box, box).has_value();
    };
    if (payload.bytes.empty() || route_of(payload.bytes) != Route::kSparse ||
        found.size() == kMostSparsePayloads || std::ranges::any_of(found, overlaps)) {
      return std::nullopt;
    }
    found.push_back({payload.bytes, std::move(box)});
  }
  return found;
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
TilePatch patch_from_payload(Bytes payload, const TensorMap& live, const Chunk& tile,
                             std::size_t shard, Bytes cells, DecodedChunk& decoded) {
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
  add_patch(result, make_sparse_patch(decoded.changes, cell_bytes(tensor.dtype)), shard, tile.box);
  return result;
}

// The same for a tile that cuts or writers have divided.
TilePatch patch_from_pieces(std::span<const SparsePayload> payloads, const TensorMap& live,
                            const Chunk& tile, std::size_t shard, Bytes cells,
                            TileScratch& scratch) {
  const TensorSpec& tensor = live.schema()[tile.tensor];
  const std::size_t width = cell_bytes(tensor.dtype);
  const Sum sum = BoxSums(tensor, tile.box).of_cells(cells);
  TilePatch result{sum, sum};
  for (const SparsePayload& payload : payloads) {
    const StridedBox where(payload.box, tile.box, width);
    Bytes piece = cells.subspan(static_cast<std::size_t>(where.start()), where.bytes());
    if (!where.is_contiguous()) {
      where.gather(cells.data(), room_for(scratch.piece, piece.size()));
      piece = {scratch.piece.data(), piece.size()};
    }
    CachePrefetch none({});
    result.decodes =
        decodes([&] { decode_chunk(tensor.dtype, payload.bytes, piece, none, scratch.decoded); });
    if (!result.decodes) return {.live_sum = sum, .decodes = false};
    const Changes& changes = scratch.decoded.changes;
    result.new_sum += BoxSums(tensor, payload.box).of_changes(changes);
    if (changes.count != 0)
      add_patch(result, make_sparse_patch(changes, width), shard, payload.box);
  }
  return result;
}

// The shard that has the whole chunk, unless it has a replica that must be compared too.
std::optional<std::size_t> only_shard_with(const TensorMap& live, const Chunk& chunk) {
  const std::vector<std::size_t>& shards = live.shards(chunk.tensor);
  if (shards.size() == 1) return shards[0];
  const auto is_replica = [&](std::size_t shard) { return live.is_replica(shard); };
  return std::ranges::any_of(shards, is_replica) ? std::nullopt
                                                 : live.shard_with(chunk.tensor, chunk.box);
}

}  // namespace

TilePatch make_tile_patch(const Chain& chain, const TensorMap& live, const Chunk& tile) {
  thread_local auto& scratch = make_thread_scratch<TileScratch>();
  const Bytes cells = live.read(tile.tensor, tile.box, scratch.live);
  const std::optional<std::size_t> shard = only_shard_with(live, tile);
  if (const auto payloads = shard ? sparse_payloads(chain, tile) : std::nullopt) {
    if (payloads->size() == 1 && payloads->front().box == tile.box) {
      return patch_from_payload(payloads->front().bytes, live, tile, *shard, cells,
                                scratch.decoded);
    }
    return patch_from_pieces(*payloads, live, tile, *shard, cells, scratch);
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
