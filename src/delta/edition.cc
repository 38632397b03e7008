#include "delta/edition.h"

#include "backend/host/reading.h"

namespace sparsesync {

Portion::Portion(const Source& source, const Schema& schema, std::span<const Part> parts)
    : source_(source) {
  for (const Part& part : parts) {
    if (part.is_replica) continue;
    const TensorSpec& tensor = schema[part.tensor];
    shards_.push_back({tensor.name, tensor.dtype, tensor.shape, part.box});
    origins_.push_back(part.shard);
  }
}

Bytes Portion::read(std::size_t shard, const Box& box, Buffer& scratch) const {
  return read_as(source_, origins_[shard], box, shards_[shard].dtype, scratch);
}

LiveEdition::LiveEdition(const Source& source, const Expectation& expected, TensorDigests digests,
                         Share share)
    : portion_(source, *expected.schema, Intake(source, expected, share).take_batch()) {
  lay_out(portion_, {*expected.schema, std::move(digests)}, share);
}

Undone::Undone(const Edition& live, const ChangeLog& log)
    : live_(live.layout().source()), log_(log) {
  for (const ShardInfo& shard : shards())
    tensors_.push_back(live.schema().find(shard.name).value());
}

Bytes Undone::read(std::size_t shard, const Box& box, Buffer& scratch) const {
  const TileGrid grid(log_.scope()->schema.cells(tensors_[shard]));
  return log_.undo({.tensor = tensors_[shard], .tile = grid.tile_at(box.offset), .box = box},
                   live_.read(shard, box, scratch), scratch);
}

std::optional<Residence> Undone::residence(std::size_t shard) const {
  std::optional<Residence> found = residence_of(live_, shard);
  if (found) found->undone = &log_;
  return found;
}

}  // namespace sparsesync
