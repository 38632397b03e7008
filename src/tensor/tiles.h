#pragma once

#include <cstdint>
#include <functional>

#include "sparsesync/tensor.h"
#include "tensor/cell_format.h"

namespace sparsesync {

// A tile of a model. Passes go through the tiles in this order.
struct TilePlace {
  std::size_t tensor = 0;
  std::uint64_t tile = 0;

  friend auto operator<=>(const TilePlace&, const TilePlace&) = default;
};

inline constexpr TilePlace kAfterLastTile{SIZE_MAX};

// The fixed grid of a tensor. Each tile is both a box and a row-major range of the whole tensor.
class TileGrid {
 public:
  explicit TileGrid(Shape cells);

  [[nodiscard]] std::uint64_t count() const { return count_; }
  [[nodiscard]] Box tile(std::uint64_t index) const;
  // The tile that holds the cell at `offset`.
  [[nodiscard]] std::uint64_t tile_at(const Shape& offset) const;

  // Calls visit(tile, chunk) for each tile that `shard` touches, in order.
  void for_each_chunk(const Box& shard, const std::function<void(std::uint64_t, Box)>& visit) const;

 private:
  Shape cells_;
  Shape step_;    // A full tile's extent.
  Shape counts_;  // Tiles along each dimension.
  std::uint64_t count_;
};

}  // namespace sparsesync
