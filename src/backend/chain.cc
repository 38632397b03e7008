#include "backend/chain.h"

#include "base/fail.h"
#include "base/thread_scratch.h"
#include "codec/chunk.h"

namespace sparsesync {
namespace {

void decode_over(DType dtype, Bytes payload, std::span<std::uint8_t> cells) {
  thread_local auto& decoded = make_thread_scratch<DecodedChunk>();
  CachePrefetch ahead(cells);
  decode_chunk(dtype, payload, cells, ahead, decoded);
  if (decoded.is_sparse) {
    decoded.changes.apply_to(cells.data(), cell_bytes(dtype));
  } else {
    std::memcpy(cells.data(), decoded.changes.new_bits.data(), cells.size());
  }
}

// Decodes what a delta has for a chunk, over the chunk's cells.
void apply_payloads(const Payloads& delta, const Chunk& chunk, std::span<std::uint8_t> cells) {
  const TensorSpec& tensor = (*delta.schema())[chunk.tensor];
  const std::size_t width = cell_bytes(tensor.dtype);
  for (const Payload& payload : delta.at(chunk.tensor, chunk.tile)) {
    const Box box = box_of(payload, *delta.schema());
    if (box == chunk.box) {
      decode_over(tensor.dtype, payload.bytes, cells);
      continue;
    }
    if (!intersect(box, chunk.box)) continue;
    if (!contains(chunk.box, box) && !is_sliceable(payload.bytes)) {
      fail<CorruptError>("a chunk of tensor {} needs old values that another rank holds.",
                         quote(tensor.name));
    }
    // Zeros stand in for the cells that are not at hand.
    thread_local auto& coded = make_thread_scratch<Buffer>();
    coded.assign(volume(box.extent) * width, 0);
    copy_shared_cells(chunk.box, cells.data(), box, coded.data(), width);
    decode_over(tensor.dtype, payload.bytes, coded);
    copy_shared_cells(box, coded.data(), chunk.box, cells.data(), width);
  }
}

// Whether a payload reaches out of the chunk, and decodes only against all of its old values.
bool needs_other_cells(const Chain& chain, const Chunk& chunk) {
  for (std::size_t delta = chain.starts[chunk.tensor].first_delta; delta < chain.deltas.size();
       ++delta) {
    for (const Payload& payload : chain.deltas[delta]->at(chunk.tensor, chunk.tile)) {
      const Box box = box_of(payload, *chain.schema);
      if (!contains(chunk.box, box) && intersect(box, chunk.box) && !is_sliceable(payload.bytes))
        return true;
    }
  }
  return false;
}

}  // namespace

Chain chain_of(std::vector<std::shared_ptr<const Payloads>> deltas,
               std::shared_ptr<const LocalCopy> base) {
  const std::shared_ptr<const Payloads> last = deltas.back();
  const Start start{base ? Origin::kBase : Origin::kLive};
  return {last->schema(),
          last->table().digests,
          std::vector<Start>(last->schema()->size(), start),
          std::move(base),
          nullptr,
          std::move(deltas)};
}

Box box_of(const Payload& payload, const Schema& schema) {
  const Box tile = TileGrid(schema.cells(payload.tensor)).tile(payload.tile);
  return payload.shard == nullptr ? tile : intersect(tile, *payload.shard).value();
}

Bytes Chain::replay(const Chunk& chunk, Bytes live, Buffer& scratch) const {
  const Start start = starts[chunk.tensor];
  if (start.origin == Origin::kResult) return result->map.read(chunk.tensor, chunk.box, scratch);
  const std::size_t width = cell_bytes((*schema)[chunk.tensor].dtype);
  const std::size_t bytes = volume(chunk.box.extent) * width;
  const std::span<std::uint8_t> cells(room_for(scratch, bytes), bytes);
  if (start.origin != Origin::kLive && needs_other_cells(*this, chunk)) {
    // The whole tile is at hand, and with it the deltas decode in any profile.
    Chunk tile = chunk;
    tile.box = TileGrid(schema->cells(chunk.tensor)).tile(chunk.tile);
    thread_local auto& whole = make_thread_scratch<Buffer>();
    copy_shared_cells(tile.box, replay(tile, {}, whole).data(), chunk.box, cells.data(), width);
    return cells;
  }

  Bytes current = live;
  if (start.origin == Origin::kBase) {
    current = base->map.read(chunk.tensor, chunk.box, scratch);
  } else if (start.origin == Origin::kAnchor) {
    std::memset(cells.data(), 0, bytes);
    apply_payloads(*anchor, chunk, cells);
    current = cells;
  }
  for (std::size_t delta = start.first_delta; delta < deltas.size(); ++delta) {
    if (deltas[delta]->at(chunk.tensor, chunk.tile).empty()) continue;
    if (current.data() != cells.data()) std::memcpy(cells.data(), current.data(), bytes);
    apply_payloads(*deltas[delta], chunk, cells);
    current = cells;
  }
  return current;
}

}  // namespace sparsesync
