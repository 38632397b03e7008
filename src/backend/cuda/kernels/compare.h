#pragma once

#include <bit>

#include "backend/cuda/kernels/prefix.h"
#include "backend/cuda/kernels/sums.h"
#include "kernels/sheets.h"

// Finds a chunk's changes in two kernels. Between them the host makes just enough room for the
// list. The mask has a bit for each cell in row-major order, and is padded to whole sheets.
namespace sparsesync::cuda {

using kernels::kSheetCells;
using kernels::kSheetColumns;
using kernels::kSheetRows;

static_assert(kTileCells == kBlockThreads * kSheetCells, "a thread takes a sheet");

struct ScanShared {
  TileKeys keys;
  Scanned result;
};

template <typename Cell>
std::uint32_t differing_cells(const Group<Cell>& one, const Group<Cell>& other) {
  std::uint32_t marks = 0;
  SPARSESYNC_UNROLL
  for (std::uint32_t i = 0; i < kGroupCells; ++i) {
    marks |= (one.cell(i) != other.cell(i) ? 1U : 0U) << i;
  }
  return marks;
}

template <typename Cell>
void scan(const ScanTask& task, Scanned& result) {
  auto& shared = shared_of<Kernel::kScan, ScanShared>();
  shared.keys.fill(task.numbers, kCellWords<Cell>);
  if (threadIdx.x == 0) shared.result = {};
  __syncthreads();
  const std::uint32_t cells = task.after.cells;
  const std::uint32_t padded = (cells + kSheetCells - 1) / kSheetCells * kSheetCells;
  const bool compares = task.before.cells != 0;
  const Array<std::uint8_t> mask{task.mask, padded / 8};
  const GroupReader<Cell> before(task.before);
  const GroupReader<Cell> after(task.after);
  GroupSummer<Cell> summer(shared.keys, task.numbers);
  std::uint32_t changed = 0;
  for (std::uint32_t first = threadIdx.x * kGroupCells; first < padded;
       first += kBlockThreads * kGroupCells) {
    std::uint32_t marks = 0;
    if (first < cells) {
      const Group<Cell> group = after.load(first);
      if (compares) marks = differing_cells(before.load(first), group);
      summer.add(group, first);
    }
    if (compares) at(mask, first / 8) = static_cast<std::uint8_t>(marks);
    changed += std::popcount(marks);
  }
  add_atomically(shared.result.sum, summer.total());
  atomicAdd(&shared.result.changed, changed);
  __syncthreads();
  if (threadIdx.x == 0) result = shared.result;
}

struct ListShared {
  PrefixSums<1> starts;
  SumLanes gain;
};

// Every thread calls it, and lists the marks of one sheet.
inline void list_positions(const ScanTask& scan, const Array<std::uint32_t>& positions,
                           PrefixSums<1>& starts) {
  struct alignas(16) Sheet {
    std::array<std::uint32_t, kSheetRows> rows;
  };
  const std::uint32_t first = threadIdx.x * kSheetCells;
  const Sheet sheet = first < scan.after.cells ? at<Sheet>(scan.mask, threadIdx.x) : Sheet{};
  std::uint32_t count = 0;
  std::uint32_t columns = 0;
  SPARSESYNC_UNROLL
  for (std::uint32_t row = 0; row < kSheetRows; ++row) {
    count += std::popcount(sheet.rows[row]);
    columns |= sheet.rows[row];
  }
  starts.counts[0][threadIdx.x] = count;
  starts.accumulate();
  std::uint32_t next = starts.counts[0][threadIdx.x];
  if (first + kSheetCells > scan.after.cells) {
    SPARSESYNC_UNROLL
    for (std::uint32_t row = 0; row < kSheetRows; ++row) {
      for (std::uint32_t marks = sheet.rows[row]; marks != 0; marks &= marks - 1) {
        at(positions, next++) = first + row * kSheetColumns + std::countr_zero(marks);
      }
    }
    return;
  }
  for (; columns != 0; columns &= columns - 1) {
    const std::uint32_t column = std::countr_zero(columns);
    std::uint32_t marks = 0;
    SPARSESYNC_UNROLL
    for (std::uint32_t row = 0; row < kSheetRows; ++row) {
      marks |= (sheet.rows[row] >> column & 1) << row;
    }
    for (; marks != 0; marks &= marks - 1) {
      at(positions, next++) = first + std::countr_zero(marks) * kSheetColumns + column;
    }
  }
}

template <typename Cell>
void list(const ScanTask& scan, const ChangeList changes, SumLanes& result) {
  auto& shared = shared_of<Kernel::kList, ListShared>();
  const Array<std::uint32_t> positions{changes.positions, changes.count};
  if (threadIdx.x == 0) shared.gain = {};
  if (changes.positions != 0) list_positions(scan, positions, shared.starts);
  __syncthreads();
  SumLanes gain{};
  for (std::uint32_t i = threadIdx.x; i < changes.count; i += kBlockThreads) {
    const std::uint32_t position = changes.positions != 0 ? at(positions, i) : i;
    const auto from = load_cell<Cell>(scan.before, position);
    const auto to = load_cell<Cell>(scan.after, position);
    at<Cell>(changes.old_cells, i) = from;
    if (changes.new_cells != 0) at<Cell>(changes.new_cells, i) = to;
    add_change(gain, scan.numbers, position, from, to);
  }
  add_atomically(shared.gain, gain);
  __syncthreads();
  if (threadIdx.x == 0) result = shared.gain;
}

}  // namespace sparsesync::cuda
