#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cache_prefetch.h"

namespace sparsesync::kernels {

inline constexpr std::size_t kStripCells = 4096;
inline constexpr std::size_t kListSlack = 2;

struct ChangeLists {
  std::uint32_t* positions;  // Up to kListSlack entries may be written past the last.
  std::uint8_t* old_bits;
  std::uint8_t* new_bits;
};

// Lists the cells that differ, among at most kStripCells that are numbered from `first`, in
// order of place. Returns how many there are, and with no lists it only counts. It counts as two
// passes.
std::size_t find_changes(std::size_t cell_bytes, const std::uint8_t* old_cells,
                         const std::uint8_t* new_cells, std::size_t count, std::uint32_t first,
                         ChangeLists out, CachePrefetch& ahead);

}  // namespace sparsesync::kernels
