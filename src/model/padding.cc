#include "model/padding.h"

#include <algorithm>

#include "base/fail.h"
#include "model/names.h"
#include "tensor/box.h"
#include "tensor/dtype.h"
#include "tensor/tiles.h"

namespace sparsesync {

bool differ_in_rows(const TensorSpec& tensor, const Shape& other) {
  const Shape& shape = tensor.shape;
  return !shape.empty() && shape.size() == other.size() && shape[0] != other[0] &&
         std::equal(shape.begin() + 1, shape.end(), other.begin() + 1) &&
         element_bits(tensor.dtype) >= 16 && is_vocabulary(tensor);
}

ShardInfo without_padding(const Source& weights, std::size_t shard, const TensorSpec& tensor,
                          std::string_view remedy) {
  ShardInfo kept = weights.shards()[shard];
  const std::int64_t rows = tensor.shape[0];
  Box padding = kept.box;
  kept.box.offset[0] = std::min(padding.offset[0], rows);
  kept.box.extent[0] = std::min(padding.extent[0], rows - kept.box.offset[0]);
  padding.offset[0] += kept.box.extent[0];
  padding.extent[0] -= kept.box.extent[0];
  Buffer scratch;
  TileGrid(kept.shape).for_each_chunk(padding, [&](std::uint64_t /*tile*/, const Box& box) {
    if (std::ranges::all_of(weights.read(shard, box, scratch),
                            [](std::uint8_t byte) { return byte == 0; }))
      return;
    fail<MismatchError>(
        "tensor {} has {} rows where {} are expected, and the others are not zeros. If they are "
        "only padding, pass the slice tensor[:{}]. {}",
        quote(kept.name), kept.shape[0], rows, rows, remedy);
  });
  kept.shape = tensor.shape;
  return kept;
}

}  // namespace sparsesync
