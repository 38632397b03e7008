#pragma once

#include <array>
#include <optional>

#include "backend/cuda/tasks.h"
#include "backend/residence.h"

// Boxes, tiles and strides in fixed arrays. A device gets through a chunk in the time that the host
// takes to allocate a few Boxes.
namespace sparsesync::cuda {

using Coordinates = std::array<std::int64_t, kMostDimensions>;

// A Box.
struct Region {
  Region() = default;
  explicit Region(const Box& box);

  [[nodiscard]] Box box() const;
  [[nodiscard]] std::uint64_t cells() const;
  [[nodiscard]] bool contains(const Region& inner) const;
  // Absent if they share no cell.
  [[nodiscard]] std::optional<Region> shared_with(const Region& other) const;

  friend bool operator==(const Region&, const Region&) = default;

  std::size_t rank = 0;
  Coordinates offset{};
  Coordinates extent{};
};

// A tile, and the cells of it that some block has.
struct TileRegion {
  std::uint64_t tile = 0;
  Region whole;
  Region chunk;
};

// TileGrid::for_each_chunk.
void for_each_chunk(const Shape& cells, const Box& box,
                    const std::function<void(const TileRegion&)>& visit);

// The memory of a block of a tensor.
class Strided {
 public:
  // Cells are read as `dtype`, or else as the shard's.
  Strided(const Residence& residence, const ShardInfo& shard, std::optional<DType> dtype = {});
  // Row-major.
  Strided(Address address, const Region& block, std::size_t cell_bytes);
  // Each cell's address is its index in a tensor of this shape.
  static Strided numbering(const Shape& cells);

  [[nodiscard]] const Region& block() const { return block_; }
  // `region` lies within the block, and has fewer than 2^32 cells.
  [[nodiscard]] View view(const Region& region) const;

 private:
  Region block_;
  Coordinates strides_{};  // In cells.
  View first_cell_;
};

// As many contiguous cells as the view gives.
View packed_like(const View& view, Address address);

inline std::uint64_t bytes_in(const View& view) {
  return std::uint64_t{view.cells} * view.cell_bytes();
}

}  // namespace sparsesync::cuda
