#pragma once

#include <span>

#include "sparsesync/weights.h"

namespace sparsesync {

// Sets tied_to and overlaps, and clears writable where a view's own cells share memory.
// The views have explicit strides, and go with the shards one to one.
void find_shared_memory(std::span<const TensorView> views, std::span<ShardInfo> shards);

}  // namespace sparsesync
