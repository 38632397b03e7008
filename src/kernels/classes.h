#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/cache_prefetch.h"
#include "kernels/class_boundaries.h"
#include "sparsesync/bytes.h"
#include "tensor/dtype.h"
#include "tensor/tiles.h"

namespace sparsesync::kernels {

// Which of a chunk's places belong to each class. A word is 64 places, and a group 16 words.
struct ClassIndex {
  static constexpr std::size_t kGroupWords = 16;
  static constexpr std::size_t kWords = kTileCells / 64;
  static constexpr std::size_t kGroups = kWords / kGroupWords;

  // Each bit of the class of each place of a word.
  using Planes = std::array<std::uint64_t, kClassBits>;

  struct Counts {
    // The members that come before each word in its group.
    alignas(64) std::array<std::int16_t, kWords> word;
    // Those before each group. After the last group comes the size of the class.
    std::array<std::int32_t, kGroups + 1> group;
    std::uint32_t size;
  };

  std::array<Planes, kWords> planes;
  std::array<Counts, kMostClasses> counts;
};

// One pass. It needs two classes or more, and a format that has exponents.
void index_classes(const CellFormat& format, Bytes cells, const ClassBoundaries& boundaries,
                   CachePrefetch& ahead, ClassIndex& index);

}  // namespace sparsesync::kernels
