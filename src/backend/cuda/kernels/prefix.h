#pragma once

#include "backend/cuda/kernels/memory.h"

namespace sparsesync::cuda {

// Rows of one count for each thread of a block, in shared memory.
template <std::uint32_t kRows>
struct PrefixSums {
  static constexpr std::uint32_t kSegment = 16;
  static constexpr std::uint32_t kSegments = kBlockThreads / kSegment;

  // Every thread calls it, once it has set its counts. Each then becomes the sum of those before
  // it in its row.
  void accumulate() {
    const std::uint32_t row = threadIdx.x / kSegments;
    const std::uint32_t segment = threadIdx.x % kSegments;
    const std::uint32_t first = segment * kSegment;
    __syncthreads();
    if (row < kRows) {
      std::uint32_t sum = 0;
      for (std::uint32_t i = first; i < first + kSegment; ++i) sum += counts[row][i];
      segment_sums[row][segment] = sum;
    }
    __syncthreads();
    if (row < kRows) {
      std::uint32_t sum = 0;
      for (std::uint32_t i = 0; i < segment; ++i) sum += segment_sums[row][i];
      for (std::uint32_t i = first; i < first + kSegment; ++i) {
        const std::uint32_t count = counts[row][i];
        counts[row][i] = sum;
        sum += count;
      }
      if (segment + 1 == kSegments) totals[row] = sum;
    }
    __syncthreads();
  }

  std::array<std::array<std::uint32_t, kBlockThreads>, kRows> counts;
  std::array<std::array<std::uint32_t, kSegments>, kRows> segment_sums;
  std::array<std::uint32_t, kRows> totals;
};

}  // namespace sparsesync::cuda
