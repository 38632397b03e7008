#pragma once

#include <cstddef>
#include <cstdint>

// Cells are scanned and ranked by their place. Each whole sheet of a chunk is taken column by
// column, so that a vector's lanes gather bit masks with no step across lanes. The cells after the
// last whole sheet keep their positions. Freestanding.
namespace sparsesync::kernels {

inline constexpr std::uint32_t kSheetRows = 16;
inline constexpr std::uint32_t kSheetColumns = 32;
inline constexpr std::uint32_t kSheetCells = kSheetRows * kSheetColumns;

// Each of these is within a chunk of `cells` cells.
template <std::uint32_t kWidth>
constexpr std::uint32_t transposed(std::uint32_t item, std::size_t cells) {
  const std::uint32_t within = item % kSheetCells;
  const std::uint32_t moved =
      item - within + within % kWidth * (kSheetCells / kWidth) + within / kWidth;
  // Signed, because vectors compare so.
  const auto end = static_cast<std::int32_t>(cells - cells % kSheetCells);
  return static_cast<std::int32_t>(item) < end ? moved : item;
}

constexpr std::uint32_t place_of(std::size_t position, std::size_t cells) {
  return transposed<kSheetColumns>(static_cast<std::uint32_t>(position), cells);
}

constexpr std::uint32_t position_of(std::size_t place, std::size_t cells) {
  return transposed<kSheetRows>(static_cast<std::uint32_t>(place), cells);
}

}  // namespace sparsesync::kernels
