#include "backend/shard_views.h"

#include <map>

#include "backend/host/reading.h"

namespace sparsesync {

void ShardViews::add(const Source& source, std::size_t shard, ShardInfo view) {
  view.tied_to.reset();
  shards_.push_back(std::move(view));
  origins_.emplace_back(&source, shard);
}

void ShardViews::clear() {
  shards_.clear();
  origins_.clear();
}

void ShardViews::keep_ties() {
  std::map<std::string_view, std::size_t> shards_named;
  for (const ShardInfo& shard : shards_) ++shards_named[shard.name];
  std::map<std::pair<const Source*, std::size_t>, std::size_t> first_in_memory;
  for (std::size_t i = 0; i < shards_.size(); ++i) {
    const auto [source, origin] = origins_[i];
    const std::size_t memory = source->shards()[origin].tied_to.value_or(origin);
    const std::size_t first = first_in_memory.try_emplace({source, memory}, i).first->second;
    if (first == i) continue;
    ShardInfo& shard = shards_[i];
    ShardInfo& other = shards_[first];
    if (shards_named[shard.name] == 1 && shards_named[other.name] == 1 &&
        shard.dtype == other.dtype && shard.shape == other.shape) {
      shard.tied_to = first;
    } else {
      shard.overlaps = other.overlaps = true;
    }
  }
}

Bytes ShardViews::read(std::size_t shard, const Box& box, Buffer& scratch) const {
  return read_as(*origins_[shard].first, origins_[shard].second, box, shards_[shard].dtype,
                 scratch);
}

// Kernels cast only to the narrower floats.
std::optional<Residence> ShardViews::residence(std::size_t shard) const {
  const auto [source, origin] = origins_[shard];
  const DType dtype = shards_[shard].dtype;
  if (dtype == DType::kF32 && source->shards()[origin].dtype != dtype) return std::nullopt;
  return residence_of(*source, origin);
}

CastSource::CastSource(const Source& source, const Schema& schema, std::span<const Part> parts)
    : Viewing(source) {
  for (const Part& part : parts) {
    const TensorSpec& tensor = schema[part.tensor];
    if (!part.is_replica)
      views.add(source, part.shard, {tensor.name, tensor.dtype, tensor.shape, part.box});
  }
}

}  // namespace sparsesync
