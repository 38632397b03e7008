#pragma once

#include <deque>
#include <optional>

#include "backend/host/tile_patch.h"
#include "sparsesync/runtime.h"

namespace sparsesync {

// Tiles that were decoded against the live weights before their version was committed.
struct DecodedTiles {
  struct Tile {
    TilePlace place;
    Bytes payload;  // Empty if the tile had none.
    Seconds read_at{0};
    std::optional<TilePatch> patch;
  };

  // A tile's result, once, if its payload is all that the chain has for it. A tile that was read
  // more than a second before `now` is read again, since an engine may have written to it
  // meanwhile. Threads may take different tiles at once.
  std::optional<TilePatch> take(const Chain& chain, const TensorMap& live, const Chunk& tile);

  std::deque<Tile> tiles;  // Ascending.
  Seconds now{0};
};

}  // namespace sparsesync
