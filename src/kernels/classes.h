#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "sparsesync/bytes.h"
#include "tensor/tiles.h"

namespace sparsesync::kernels {

inline constexpr std::size_t kMostClasses = 8;

// A cell's class is the number of boundaries that are at or below its exponent.
struct ClassBoundaries {
  std::size_t classes = 1;
  std::array<std::uint8_t, kMostClasses - 1> at{};  // Ascending; classes - 1 are in use.
};

// Translates between a cell's position in a chunk and its rank within its class.
struct ClassIndex {
  static constexpr std::size_t kSearchWindow = 32;
  static constexpr std::size_t kStride = kTileCells / 64 + kSearchWindow + 8;

  std::size_t words = 0;
  // For each class and each 64 cells: its members there, and how many came before.
  std::array<std::array<std::uint64_t, kStride>, kMostClasses> members;
  std::array<std::array<std::int32_t, kStride>, kMostClasses> before;

  [[nodiscard]] std::size_t size_of(std::size_t cls) const {
    return static_cast<std::size_t>(before[cls][words]);
  }
};

// `exponents` must be readable up to the next multiple of 64. Needs two classes or more. What
// lies after `cells` is prefetched meanwhile.
void index_classes(const std::uint8_t* exponents, std::size_t count,
                   const ClassBoundaries& boundaries, Bytes cells, ClassIndex& index);

// Both work in place. Ranks must ascend, and be below the size of the class.
void positions_to_ranks(const ClassIndex& index, std::size_t cls, std::span<std::uint32_t> cells);
void ranks_to_positions(const ClassIndex& index, std::size_t cls, std::span<std::uint32_t> cells);

}  // namespace sparsesync::kernels
