#include "model/casts.h"

#include <algorithm>
#include <map>

#include "backend/host/reading.h"
#include "backend/shard_views.h"
#include "model/names.h"

namespace sparsesync {

DTypeChoice choose_dtypes(std::optional<DType> dtype, const ModelFacts* facts) {
  return {.dtype = dtype,
          .is_exact = [facts](const ShardInfo& tensor, const std::vector<ShardInfo>& others) {
            if (is_scale(tensor, others)) return true;
            return tensor.dtype == DType::kF32 &&
                   (facts != nullptr ? facts->has_trait(tensor.name, Trait::kExact)
                                     : is_router_bias(tensor.name));
          }};
}

bool honours_dtype(const Schema& schema, std::optional<DType> dtype) {
  if (!dtype ||
      std::ranges::find(schema.tensors(), *dtype, &TensorSpec::dtype) != schema.tensors().end())
    return true;
  return cast_schema(schema.whole_shards(), choose_dtypes(dtype)) == schema;
}

std::optional<DType> main_dtype(const std::vector<ShardInfo>& tensors) {
  std::map<DType, std::uint64_t> cells;
  for (const ShardInfo& tensor : tensors) {
    if (can_cast(tensor.dtype, DType::kBF16, Casting::kFromAnyFloat) &&
        !is_scale(tensor, tensors)) {
      cells[tensor.dtype] += volume(tensor.box.extent);
    }
  }
  const auto most =
      std::ranges::max_element(cells, {}, [](const auto& entry) { return entry.second; });
  return most == cells.end() ? std::nullopt : std::optional(most->first);
}

std::vector<std::string> find_rounded(const Source& weights, const Schema& schema,
                                      const ModelFacts& facts) {
  std::vector<std::string> rounded;

  std::array<Buffer, 3> scratch;
  for (std::size_t shard = 0; shard < weights.shards().size(); ++shard) {
    const ShardInfo& given = weights.shards()[shard];
    const auto tensor =
        given.dtype == DType::kF32 ? schema.find(checkpoint_name(given.name)) : std::nullopt;
    if (!tensor || schema[*tensor].dtype == given.dtype ||
        !can_cast(given.dtype, schema[*tensor].dtype, Casting::kFromF32))
      continue;
    if (!facts.has_trait(given.name, Trait::kWide)) continue;
    const DType sent = schema[*tensor].dtype;
    bool is_exact = true;
    TileGrid(given.shape).for_each_chunk(given.box, [&](std::uint64_t /*tile*/, const Box& box) {
      if (!is_exact) return;
      const Bytes cells = weights.read(shard, box, scratch[0]);
      is_exact = std::ranges::equal(
          cells,
          cast_to(DType::kF32, sent, cast_to(sent, DType::kF32, cells, scratch[1]), scratch[2]));
    });
    if (!is_exact) rounded.push_back(given.name);
  }
  return rounded;
}

std::shared_ptr<const Source> cast_like(std::shared_ptr<const Source> base, const Schema& schema) {
  const std::vector<Part> parts =
      match_shards(base->shards(), {&schema, Casting::kFromAnyFloat}).parts;
  const auto is_cast = [&](const Part& part) {
    return base->shards()[part.shard].dtype != schema[part.tensor].dtype;
  };
  if (std::ranges::none_of(parts, is_cast)) return base;
  return {new CastSource(*base, schema, parts), [base](const Source* cast) { delete cast; }};
}

}  // namespace sparsesync
