#pragma once

#include "sparsesync/weights.h"
#include "tensor/box.h"
#include "tensor/dtype.h"

namespace sparsesync {

// The bytes of a row-major shard from the first cell of a box to its last. A tile bounds them.
struct Span {
  Span(const ShardInfo& shard, std::uint64_t shard_offset, const Box& box)
      : cells(box, box, row_major_strides(shard.box.extent, cell_bytes(shard.dtype)),
              cell_bytes(shard.dtype)),
        offset(shard_offset + static_cast<std::uint64_t>(
                                  StridedBox(box, shard.box, cell_bytes(shard.dtype)).start())),
        bytes(static_cast<std::size_t>(cells.offset_of(volume(box.extent) - 1)) +
              cell_bytes(shard.dtype)) {}

  StridedBox cells;  // Relative to `offset`.
  std::uint64_t offset;
  std::size_t bytes;
};

}  // namespace sparsesync
