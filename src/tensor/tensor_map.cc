#include "tensor/tensor_map.h"

#include "base/raw.h"
#include "tensor/box.h"
#include "tensor/dtype.h"

namespace sparsesync {

TensorMap::TensorMap(const Source& source, const Schema& schema, Coverage coverage,
                     const Schema* only)
    : source_(source),
      schema_(schema),
      coverage_(coverage),
      shards_(schema.size()),
      is_replica_(source.shards().size()),
      is_split_(schema.size()) {
  ShardMatch match = match_shards(
      source.shards(), {.schema = only != nullptr ? only : &schema, .coverage = coverage});
  differences_ = std::move(match.differences);
  if (only != nullptr) differences_.unknown.clear();
  for (Part& part : match.parts) {
    if (only != nullptr) part.tensor = schema.find((*only)[part.tensor].name).value();
    shards_[part.tensor].push_back(part.shard);
    is_replica_[part.shard] = part.is_replica;
  }
  require_no_overlap(schema, match.parts);
  ties_ = find_ties(source.shards(), match.parts);
  for (const std::size_t tensor : held()) {
    std::vector<const Box*> boxes;
    for (const std::size_t shard : shards_[tensor]) {
      if (!is_replica_[shard]) boxes.push_back(&source.shards()[shard].box);
    }
    is_split_[tensor] = total_volume(boxes) != volume(schema.cells(tensor));
    if (is_split_[tensor] && coverage == Coverage::kWhole) {
      require_tiling(schema[tensor].name, schema.cells(tensor), boxes);
    }
  }
}

std::vector<Part> TensorMap::parts(std::span<const std::size_t> tensors) const {
  std::vector<Part> parts;
  parts.reserve(tensors.size());
  for (const std::size_t tensor : tensors) {
    if (!is_split(tensor)) {
      if (holds(tensor)) parts.push_back({tensor, whole_box(schema_.cells(tensor))});
      continue;
    }
    for (const std::size_t shard : shards_[tensor]) {
      if (!is_replica(shard)) parts.push_back({tensor, source_.shards()[shard].box, shard});
    }
  }
  return parts;
}

std::vector<std::size_t> TensorMap::held() const {
  std::vector<std::size_t> tensors;
  for (std::size_t tensor = 0; tensor < shards_.size(); ++tensor) {
    if (holds(tensor)) tensors.push_back(tensor);
  }
  return tensors;
}

std::vector<std::size_t> TensorMap::split_tensors() const {
  std::vector<std::size_t> tensors;
  for (std::size_t tensor = 0; tensor < shards_.size(); ++tensor) {
    if (is_split(tensor)) tensors.push_back(tensor);
  }
  return tensors;
}

std::optional<std::size_t> TensorMap::shard_with(std::size_t tensor, const Box& box) const {
  for (const std::size_t shard : shards_[tensor]) {
    if (contains(source_.shards()[shard].box, box)) return shard;
  }
  return std::nullopt;
}

Bytes TensorMap::read(std::size_t tensor, const Box& box, Buffer& scratch) const {
  if (const auto shard = shard_with(tensor, box)) return source_.read(*shard, box, scratch);
  const std::vector<ShardInfo>& all = source_.shards();
  const std::size_t width = cell_bytes(schema_[tensor].dtype);
  const std::size_t bytes = volume(box.extent) * width;
  std::uint8_t* out = room_for(scratch, bytes);
  Buffer piece_scratch;
  for (const std::size_t shard : shards_[tensor]) {
    const std::optional<Box> piece = intersect(all[shard].box, box);
    if (!piece || is_replica_[shard]) continue;
    StridedBox(*piece, box, width).spread(source_.read(shard, *piece, piece_scratch).data(), out);
  }
  return {out, bytes};
}

}  // namespace sparsesync
