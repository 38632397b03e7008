#pragma once

#include <span>

#include "codec/bits.h"
#include "tensor/dtype.h"

// The two routes that code every cell of a chunk.
namespace sparsesync {

// A step for each cell, zero included. The writer needs room for twice the cells, and 64 bytes.
void put_all_steps(BitWriter& writer, const CellFormat& format, Bytes old_cells, Bytes new_cells);
void take_all_steps(BitReader& reader, const CellFormat& format, Bytes old_cells,
                    std::uint8_t* new_cells);

// Byte planes through zstd, with no use of old values.
void put_planes(Buffer& out, const CellFormat& format, Bytes cells);
void take_planes(Bytes payload, const CellFormat& format, std::span<std::uint8_t> cells);

}  // namespace sparsesync
