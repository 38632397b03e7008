#pragma once

#include <vector>

#include "delta/chain.h"
#include "delta/digest.h"

namespace sparsesync {

struct TilePatch {
  Sum live_sum;
  Sum new_sum;
  bool decodes = true;
  std::vector<BlockPatch> patches;  // For each shard that differs from the result.
};

// Compares a tile of the live weights, or a split tensor's part of it, with the chain's result. It
// writes nothing.
TilePatch make_tile_patch(const Chain& chain, const Layout& live, const Chunk& tile);

}  // namespace sparsesync
