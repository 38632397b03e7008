#include "kernels/quantize.h"

#include "base/raw.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/quantize.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

// Plain loops, which the compiler vectorises for each target.
HWY_BEFORE_NAMESPACE();
namespace sparsesync::kernels::HWY_NAMESPACE {

// Calls visit(first cell, count, block) for each run of cells that lies in one row and block.
template <typename Visit>
HWY_INLINE void for_each_run(const BlockGrid& grid, Visit visit) {
  std::size_t first = 0;
  for (std::uint32_t row = 0; row < grid.rows; ++row) {
    std::uint64_t block = grid.block_at(row, 0);
    for (std::uint32_t column = 0, count = grid.run_at(0); column < grid.columns;) {
      visit(first, count, block++);
      first += count;
      column += count;
      count = std::min(grid.block_columns, grid.columns - column);
    }
  }
}

void raise_all(const std::uint8_t* cells, const BlockGrid& grid, std::uint16_t* peaks) {
  for_each_run(grid, [&](std::size_t first, std::size_t count, std::uint64_t block) HWY_ATTR {
    auto peak = static_cast<std::int16_t>(peaks[block]);
    for (std::size_t i = first; i < first + count; ++i) {
      peak = std::max(peak, static_cast<std::int16_t>(load<std::uint16_t>(cells, i) & 0x7FFF));
    }
    peaks[block] = static_cast<std::uint16_t>(peak);
  });
}

template <bool kDivides>
HWY_INLINE void quantize_run(const std::uint8_t* HWY_RESTRICT cells, std::size_t count,
                             float operand, std::uint8_t* HWY_RESTRICT codes) {
  for (std::size_t i = 0; i < count; ++i) {
    codes[i] = code_of(load<std::uint16_t>(cells, i), operand, kDivides);
  }
}

void quantize_all(const std::uint8_t* cells, const BlockGrid& grid, const std::uint8_t* peaks,
                  Fp8Format format, std::uint8_t* codes) {
  for_each_run(grid, [&](std::size_t first, std::size_t count, std::uint64_t block) HWY_ATTR {
    const float operand = operand_of(load<std::uint16_t>(peaks, block), format);
    if (format.divides()) {
      quantize_run<true>(cells + 2 * first, count, operand, codes + first);
    } else {
      quantize_run<false>(cells + 2 * first, count, operand, codes + first);
    }
  });
}

}  // namespace sparsesync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsesync::kernels {
namespace {

HWY_EXPORT(raise_all);
HWY_EXPORT(quantize_all);

}  // namespace

void raise_peaks(const std::uint8_t* cells, const BlockGrid& grid, std::uint16_t* peaks) {
  HWY_DYNAMIC_DISPATCH(raise_all)(cells, grid, peaks);
}

void quantize_cells(const std::uint8_t* cells, const BlockGrid& grid, const std::uint8_t* peaks,
                    Fp8Format format, std::uint8_t* codes) {
  HWY_DYNAMIC_DISPATCH(quantize_all)(cells, grid, peaks, format, codes);
}

}  // namespace sparsesync::kernels
#endif
