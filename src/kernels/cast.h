#pragma once

#include <cstddef>
#include <cstdint>

#include "sparsesync/tensor.h"

namespace sparsesync::kernels {

// From F32, F64, BF16 or F16 to BF16 or F16, by way of F32, rounding to nearest even. The bits are
// those of PyTorch's cast of a contiguous x86 CPU tensor: any NaN becomes 0xFFFF in BF16, and is
// quieted in F16, keeping its sign and the top of its payload.
void cast_cells(DType from, const std::uint8_t* cells, std::size_t count, DType to,
                std::uint8_t* out);

// Its first half, to F32, which is exact from BF16 and F16.
void widen_cells(DType from, const std::uint8_t* cells, std::size_t count, std::uint8_t* out);

}  // namespace sparsesync::kernels
