#pragma once

#include "backend/backend.h"

namespace sparsesync {

// Compares a tile of the live weights, or a split tensor's part of it, with the chain's result. It
// writes nothing.
TilePatch make_tile_patch(const Chain& chain, const TensorMap& live, const Chunk& tile);

}  // namespace sparsesync
