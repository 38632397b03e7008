#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/cache_prefetch.h"
#include "kernels/sum_keys.h"

namespace sparsesync::kernels {

// The keyed sum of a tensor's 16-bit words that docs/format.md defines. Sums of parts add up.
struct Sum {
  static constexpr std::size_t kLanes = kSumLanes;
  SumLanes lanes{};

  Sum& operator+=(const Sum& other) {
    for (std::size_t lane = 0; lane < kLanes; ++lane) lanes[lane] += other.lanes[lane];
    return *this;
  }
  friend Sum operator+(Sum a, const Sum& b) { return a += b; }
  friend Sum operator-(Sum a, const Sum& b) {
    for (std::size_t lane = 0; lane < kLanes; ++lane) a.lanes[lane] -= b.lanes[lane];
    return a;
  }
  friend bool operator==(const Sum&, const Sum&) = default;
};

// `first_cell` is the row-major index of the first cell in the whole tensor.
Sum sum_cells(std::size_t cell_bytes, const std::uint8_t* cells, std::size_t count,
              std::uint64_t first_cell, CachePrefetch& ahead);

// What the sum gains when the cells at `first_cell` + positions, all within one tile, go from one
// value to the other.
Sum sum_changes(std::size_t cell_bytes, std::span<const std::uint32_t> positions,
                const std::uint8_t* from, const std::uint8_t* to, std::uint64_t first_cell);

}  // namespace sparsesync::kernels
