#pragma once

#include <vector>

#include "backend/chain.h"
#include "tensor/chunks.h"

namespace sparsesync {

// What a chunk of the live weights lacks of a chain's result.
struct TilePatch {
  Sum live_sum;
  Sum new_sum;
  bool decodes = true;
  std::vector<BlockPatch> patches;  // For each shard that differs from the result.
};

// Compares a tile of the live weights, or a split tensor's part of it, with the chain's result. It
// writes nothing.
TilePatch make_tile_patch(const Chain& chain, const TensorMap& live, const Chunk& tile);

}  // namespace sparsesync
