#include "analyze/change_marks.h"

#include "base/folder.h"

namespace sparsesync {

ChangeMarks::ChangeMarks(const Schema& schema, const fs::path& folder) {
  std::uint64_t bytes = 0;
  for (std::size_t tensor = 0; tensor < schema.size(); ++tensor) {
    const TileGrid grid(schema.cells(tensor));
    const std::uint64_t most_cells = grid.count() == 0 ? 0 : volume(grid.tile(0).extent);
    places_.push_back({bytes, divide_up<std::uint64_t>(most_cells, 8)});
    bytes += grid.count() * places_.back().tile_bytes;
  }
  if (bytes == 0) return;
  make_folders(folder);
  bits_ = File::temporary(folder).map_for_writing(bytes);
}

std::uint64_t ChangeMarks::mark(const Chunk& tile, std::span<const std::uint32_t> positions) {
  const Place& place = places_[tile.tensor];
  std::uint8_t* bits = bits_.get() + place.offset + tile.tile * place.tile_bytes;
  std::uint64_t marked = 0;
  for (const std::uint32_t position : positions) {
    marked += bits[position / 8] >> position % 8 & 1U;
    bits[position / 8] |= 1U << position % 8;
  }
  return marked;
}

}  // namespace sparsesync
