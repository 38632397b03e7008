#include "tensor/tiles.h"

#include <algorithm>

#include "base/raw.h"
#include "tensor/box.h"
#include "tensor/dtype.h"

namespace sparsesync {

TileGrid::TileGrid(Shape cells)
    : cells_(std::move(cells)), step_(cells_.size(), 1), counts_(cells_) {
  std::int64_t inner = 1;
  for (std::size_t d = cells_.size(); d-- > 0 && cells_[d] > 0;) {
    // Even steps leave no sliver at the end.
    step_[d] = divide_up(cells_[d], divide_up(cells_[d], kTileCells / inner));
    counts_[d] = divide_up(cells_[d], step_[d]);
    if (counts_[d] > 1) break;
    inner *= cells_[d];
  }
  count_ = volume(counts_);
}

Box TileGrid::tile(std::uint64_t index) const {
  Box box{step_, step_};
  auto rest = static_cast<std::int64_t>(index);
  for (std::size_t d = cells_.size(); d-- > 0;) {
    box.offset[d] = rest % counts_[d] * step_[d];
    box.extent[d] = std::min(step_[d], cells_[d] - box.offset[d]);
    rest /= counts_[d];
  }
  return box;
}

std::uint64_t TileGrid::tile_at(const Shape& offset) const {
  std::int64_t index = 0;
  for (std::size_t d = 0; d < cells_.size(); ++d) index = index * counts_[d] + offset[d] / step_[d];
  return static_cast<std::uint64_t>(index);
}

void TileGrid::for_each_chunk(const Box& shard,
                              const std::function<void(std::uint64_t, Box)>& visit) const {
  if (volume(shard.extent) == 0) return;
  Shape corner = shard.offset;
  for (bool more = true; more;) {
    const std::uint64_t index = tile_at(corner);
    visit(index, intersect(tile(index), shard).value());
    more = false;
    for (std::size_t d = cells_.size(); d-- > 0 && !more;) {
      corner[d] = (corner[d] / step_[d] + 1) * step_[d];
      more = corner[d] < shard.offset[d] + shard.extent[d];
      if (!more) corner[d] = shard.offset[d];
    }
  }
}

}  // namespace sparsesync
