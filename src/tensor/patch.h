#pragma once

#include <cstdint>

#include "base/wire.h"
#include "sparsesync/weights.h"
#include "tensor/box.h"

namespace sparsesync {

// Target::write for one patch whose box lies at `where` in `memory`.
std::uint64_t write_patch(const BlockPatch& patch, Direction direction, std::size_t cell_bytes,
                          const StridedBox& where, std::uint8_t* memory);

std::uint64_t memory_bytes(const BlockPatch& patch);

// For undo logs and journals.
void put_patch(Buffer& out, const BlockPatch& patch);
// Throws CorruptError unless the patch fits one tile of one of the shards.
BlockPatch take_patch(WireReader& reader, const std::vector<ShardInfo>& shards);

void put_box(Buffer& out, const Box& box);
// Throws CorruptError unless it lies within `outer`.
Box take_box(WireReader& reader, const Box& outer);

}  // namespace sparsesync
