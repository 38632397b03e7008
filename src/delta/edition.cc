#include "delta/edition.h"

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

}  // namespace sparsesync
