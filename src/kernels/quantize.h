#pragma once

#include <cstdint>

#include "kernels/fp8.h"

namespace sparsesync::kernels {

// Both take the BF16 cells of the grid's rectangle, in row-major order.

// Raises each peak to the largest magnitude that the rectangle has in its block.
void raise_peaks(const std::uint8_t* cells, const BlockGrid& grid, std::uint16_t* peaks);
void quantize_cells(const std::uint8_t* cells, const BlockGrid& grid, const std::uint8_t* peaks,
                    Fp8Format format, std::uint8_t* codes);

}  // namespace sparsesync::kernels
