#pragma once

#include <array>

#include "sparsesync/bytes.h"
#include "sparsesync/tensor.h"

namespace sparsesync {

// What FP32 weights are compared in.
inline constexpr std::array<DType, 4> kPrecisions = {DType::kF32, DType::kBF16, DType::kF16,
                                                     DType::kF8E4M3};

// FP32 cells in one of kPrecisions, in `scratch` or in place. FP8 has no scale, and saturates.
Bytes round_to(DType precision, Bytes f32_cells, Buffer& scratch);

}  // namespace sparsesync
