#include "delta/chain_source.h"

#include "base/fail.h"
#include "base/raw.h"

namespace sparsesync {

ChainSource::ChainSource(Chain chain, const TensorMap* live)
    : chain_(std::move(chain)), live_(live), shards_(chain_.schema->whole_shards()) {}

Bytes ChainSource::read(std::size_t shard, const Box& box, Buffer& scratch) const {
  const TileGrid grid(shards_[shard].box.extent);
  Chunk chunk{.tensor = shard, .tile = grid.tile_at(box.offset), .box = box};
  if (chain_.starts[shard].origin != Origin::kLive) return chain_.replay(chunk, {}, scratch);
  if (!live_->is_split(shard)) chunk.box = grid.tile(chunk.tile);
  if (chunk.box == box) return chain_.replay(chunk, live_->read(shard, box, scratch), scratch);
  Buffer whole;
  const StridedBox where(box, chunk.box, cell_bytes(shards_[shard].dtype));
  where.gather(chain_.replay(chunk, live_->read(shard, chunk.box, whole), whole).data(),
               room_for(scratch, where.bytes()));
  return {scratch.data(), where.bytes()};
}

void ChainSource::require_digests(const TensorDigests& digests) const {
  sparsesync::require_digests(*chain_.schema, chain_.digests, digests);
}

DigestedWeights result_of(Chain chain, const TensorMap* live) {
  ModelDigests model{*chain.schema, chain.digests};
  return {std::make_shared<ChainSource>(std::move(chain), live), std::move(model)};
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
