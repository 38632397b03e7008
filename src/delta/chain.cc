#include "delta/chain.h"

#include "base/fail.h"
#include "codec/chunk.h"

namespace sparsesync {
namespace {

void decode_over(DType dtype, Bytes payload, std::span<std::uint8_t> cells) {
  thread_local DecodedChunk decoded;
  decode_chunk(dtype, payload, cells, decoded);
  if (decoded.is_sparse) {
    decoded.changes.apply_to(cells.data(), cell_bytes(dtype));
  } else {
    std::memcpy(cells.data(), decoded.changes.new_bits.data(), cells.size());
  }
}

}  // namespace

Chain chain_of(std::vector<std::shared_ptr<const Payloads>> deltas,
               std::shared_ptr<const Base> base) {
  const std::shared_ptr<const Payloads> last = deltas.back();
  const Start start{base ? Origin::kBase : Origin::kLive};
  return {last->schema(),
          last->table().digests,
          std::vector<Start>(last->schema()->size(), start),
          std::move(base),
          nullptr,
          std::move(deltas)};
}

void apply_payloads(const Payloads& delta, const Chunk& tile, std::span<std::uint8_t> cells) {
  const DType dtype = (*delta.schema())[tile.tensor].dtype;
  for (const Payload& payload : delta.at(tile.tensor, tile.tile)) {
    if (payload.shard == nullptr) {
      decode_over(dtype, payload.bytes, cells);
      continue;
    }
    thread_local Buffer scratch;
    const StridedBox where(intersect(tile.box, *payload.shard).value(), tile.box,
                           cell_bytes(dtype));
    const std::span<std::uint8_t> chunk(room_for(scratch, where.bytes()), where.bytes());
    where.gather(cells.data(), chunk.data());
    decode_over(dtype, payload.bytes, chunk);
    where.spread(chunk.data(), cells.data());
  }
}

Bytes Chain::replay(const Chunk& tile, Bytes live, Buffer& scratch) const {
  const Start start = starts[tile.tensor];
  const std::size_t bytes = volume(tile.box.extent) * cell_bytes((*schema)[tile.tensor].dtype);
  const std::span<std::uint8_t> cells(room_for(scratch, bytes), bytes);
  Bytes current = live;
  if (start.origin == Origin::kBase) {
    current = base->layout.read(tile.tensor, tile.box, scratch);
  } else if (start.origin == Origin::kAnchor) {
    std::memset(cells.data(), 0, bytes);
    apply_payloads(*anchor, tile, cells);
    current = cells;
  }
  for (std::size_t delta = start.first_delta; delta < deltas.size(); ++delta) {
    if (deltas[delta]->at(tile.tensor, tile.tile).empty()) continue;
    if (current.data() != cells.data()) std::memcpy(cells.data(), current.data(), bytes);
    apply_payloads(*deltas[delta], tile, cells);
    current = cells;
  }
  return current;
}

ChainSource::ChainSource(Chain chain, const Layout* live)
    : chain_(std::move(chain)), live_(live), shards_(chain_.schema->whole_shards()) {}

Bytes ChainSource::read_tile(const Chunk& tile, Buffer& scratch) const {
  const bool starts_live = chain_.starts[tile.tensor].origin == Origin::kLive;
  return chain_.replay(tile, starts_live ? live_->read(tile.tensor, tile.box, scratch) : Bytes(),
                       scratch);
}

Bytes ChainSource::read(std::size_t shard, const Box& box, Buffer& scratch) const {
  const TileGrid grid(shards_[shard].box.extent);
  Chunk tile{.tensor = shard, .tile = grid.tile_at(box.offset)};
  tile.box = grid.tile(tile.tile);
  if (tile.box == box) return read_tile(tile, scratch);
  Buffer whole;
  const StridedBox where(box, tile.box, cell_bytes(shards_[shard].dtype));
  where.gather(read_tile(tile, whole).data(), room_for(scratch, where.bytes()));
  return {scratch.data(), where.bytes()};
}

void ChainSource::require_digests(const TensorDigests& digests) const {
  sparsesync::require_digests(*chain_.schema, chain_.digests, digests);
}

void require_digests(const Schema& schema, const TensorDigests& wanted,
                     const TensorDigests& found) {
  std::vector<std::size_t> wrong;
  for (std::size_t tensor = 0; tensor < found.size(); ++tensor) {
    if (found[tensor] != wanted[tensor]) wrong.push_back(tensor);
  }
  if (!wrong.empty()) fail_wrong_result(schema, wrong);
}

void fail_wrong_result(const Schema& schema, const std::vector<std::size_t>& tensors) {
  fail<CorruptError>(
      "decoding gave the wrong digest for {}: a delta is damaged, or the weights changed while "
      "they were read.",
      quote_some(schema.names(tensors)));
}

}  // namespace sparsesync
