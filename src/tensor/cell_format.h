#pragma once

#include <cstddef>
#include <cstdint>

// Freestanding.
namespace sparsesync {

// Part of the format. A BF16 tile is 256 KiB, which stays in L2.
inline constexpr std::int64_t kTileCells = std::int64_t{1} << 17;

// How the codec sees a cell. Its exponent is (cell >> exponent_shift) & exponent_mask.
struct CellFormat {
  std::size_t bytes = 1;
  bool sign_magnitude = false;
  int exponent_shift = 0;
  std::uint8_t exponent_mask = 0;  // Zero for a dtype that is not sorted into classes.
};

}  // namespace sparsesync
