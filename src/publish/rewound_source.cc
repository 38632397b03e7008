#include "publish/rewound_source.h"

namespace sparsesync {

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
