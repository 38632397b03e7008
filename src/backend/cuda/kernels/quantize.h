#pragma once

#include "backend/cuda/kernels/cells.h"
#include "kernels/fp8.h"

namespace sparsesync::cuda {

// Of the cells from `first` up to `end`.
inline std::uint32_t peak_of_run(const GroupReader<std::uint16_t>& cells, std::uint32_t first,
                                 std::uint32_t end) {
  std::uint32_t peak = 0;
  for (std::uint32_t start = first - first % kGroupCells; start < end; start += kGroupCells) {
    const Group<std::uint16_t> group = cells.load(start);
    SPARSESYNC_UNROLL
    for (std::uint32_t i = 0; i < kGroupCells; ++i) {
      if (start + i >= first && start + i < end) peak = std::max(peak, group.cell(i) & 0x7FFFU);
    }
  }
  return peak;
}

// A thread takes whole blocks, so that none waits for another.
inline void set_peaks(const PeakTask& task) {
  const kernels::BlockGrid grid = task.grid;
  const GroupReader<std::uint16_t> cells(task.cells);
  const std::uint64_t blocks = grid.block_at(grid.rows - 1, grid.columns - 1) + 1;
  for (std::uint32_t block = threadIdx.x; block < blocks; block += kBlockThreads) {
    const std::uint32_t top = block / grid.pitch * grid.block_rows;
    const std::uint32_t end_row = std::min(top + grid.block_rows - grid.top, grid.rows);
    const std::uint32_t column =
        std::max(block % grid.pitch * grid.block_columns, grid.left) - grid.left;
    const std::uint32_t run = grid.run_at(column);
    std::uint32_t peak = 0;
    for (std::uint32_t row = std::max(top, grid.top) - grid.top; row < end_row; ++row) {
      const std::uint32_t first = row * grid.columns + column;
      peak = std::max(peak, peak_of_run(cells, first, first + run));
    }
    at<std::uint16_t>(task.peaks, block) = static_cast<std::uint16_t>(peak);
  }
}

// The last group is written whole, since the workspace is handed out in multiples of 16 bytes.
inline void write_codes(const QuantizeTask& task) {
  const kernels::BlockGrid grid = task.grid;
  const kernels::Fp8Format format = task.format;
  const GroupReader<std::uint16_t> cells(task.cells);
  const std::uint32_t count = task.cells.cells;
  for (std::uint32_t first = threadIdx.x * kGroupCells; first < count;
       first += kBlockThreads * kGroupCells) {
    Group<std::uint16_t> values = cells.load(first);
    Group<std::uint8_t> codes{};
    std::uint32_t run_end = first;
    float operand = 1;
    SPARSESYNC_NO_UNROLL
    for (std::uint32_t position = first; position < first + kGroupCells; ++position) {
      if (position == run_end && position < count) {
        const std::uint32_t column = position % grid.columns;
        const auto block =
            static_cast<std::int64_t>(grid.block_at(position / grid.columns, column));
        operand = kernels::operand_of(at<std::uint16_t>(task.peaks, block), format);
        run_end += grid.run_at(column);
      }
      codes.shift_in(kernels::code_of(values.cell(0), operand, format.divides()));
      values.shift_in(0);
    }
    at<Group<std::uint8_t>>(task.to + first) = codes;
  }
}

inline void write_scales(const QuantizeTask& task) {
  const kernels::ScaleType type = task.format.type;
  const std::size_t bytes = type == kernels::ScaleType::kF32    ? 4
                            : type == kernels::ScaleType::kBF16 ? 2
                                                                : 1;
  for (std::uint32_t i = threadIdx.x; i < task.cells.cells; i += kBlockThreads) {
    const std::uint32_t scale =
        kernels::stored_scale(load_cell<std::uint16_t>(task.cells, i), task.format);
    with_coded_cell(bytes, [&](auto cell) {
      at<decltype(cell)>(task.to, i) = static_cast<decltype(cell)>(scale);
    });
  }
}

}  // namespace sparsesync::cuda
