#include "publish/tracked_sources.h"

#include "backend/host/reading.h"

namespace sparsesync {

CastSource::CastSource(const Source& source, const ExpectedSchema& expected) : source_(source) {
  for (const Part& part : require_match(source.shards(), expected)) {
    if (part.is_replica) continue;
    const TensorSpec& tensor = (*expected.schema)[part.tensor];
    shards_.push_back({tensor.name, tensor.dtype, tensor.shape, part.box});
    origins_.push_back(part.shard);
  }
}

Bytes CastSource::read(std::size_t shard, const Box& box, Buffer& scratch) const {
  return read_as(source_, origins_[shard], box, shards_[shard].dtype, scratch);
}

RewoundSource::RewoundSource(const TensorMap& live, const ChangeLog& log)
    : live_(live.source()), log_(log) {
  for (const ShardInfo& shard : shards())
    tensors_.push_back(live.schema().find(shard.name).value());
}

Bytes RewoundSource::read(std::size_t shard, const Box& box, Buffer& scratch) const {
  const TileGrid grid(log_.scope()->schema.cells(tensors_[shard]));
  return log_.undo({.tensor = tensors_[shard], .tile = grid.tile_at(box.offset), .box = box},
                   live_.read(shard, box, scratch), scratch);
}

std::optional<Residence> RewoundSource::residence(std::size_t shard) const {
  std::optional<Residence> found = residence_of(live_, shard);
  if (found) found->rewound = &log_;
  return found;
}

}  // namespace sparsesync
