#pragma once

#include <span>

#include "kernels/bits.h"
#include "tensor/dtype.h"

// The two routes that code every cell of a chunk.
namespace sparsesync {

// Room that is enough for put_all_steps.
inline std::size_t all_steps_bound_bytes(std::size_t cells, const CellFormat& format) {
  return cells * (2 * format.bytes + 1) + 64;
}
// From a sample.
std::size_t estimate_all_steps_bytes(const CellFormat& format, Bytes old_cells, Bytes new_cells);
// A step for each cell, zero included.
void put_all_steps(BitWriter& writer, const CellFormat& format, Bytes old_cells, Bytes new_cells);
void take_all_steps(BitReader& reader, const CellFormat& format, Bytes old_cells,
                    std::uint8_t* new_cells);

// Byte planes through zstd, with no use of old values.
void put_planes(Buffer& out, const CellFormat& format, Bytes cells);
void take_planes(Bytes payload, const CellFormat& format, std::span<std::uint8_t> cells);

}  // namespace sparsesync
