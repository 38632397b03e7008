#pragma once

#include "backend/cuda/kernels/cells.h"

namespace sparsesync::cuda {

template <typename Cell>
void copy(const CopyTask& task) {
  const GroupReader<Cell> from(task.from);
  const GroupReader<Cell> to(task.to);
  const std::uint32_t cells = task.from.cells;
  for (std::uint32_t first = threadIdx.x * kGroupCells; first < cells;
       first += kBlockThreads * kGroupCells) {
    Group<Cell> group = from.load(first);
    if (const Address address = to.address_of(first)) {
      at<Group<Cell>>(address) = group;
      continue;
    }
    SPARSESYNC_NO_UNROLL
    for (std::uint32_t i = first; i < std::min(first + kGroupCells, cells); ++i) {
      at<Cell>(task.to.address, offset_of(task.to, i)) = group.cell(0);
      group.shift_in(0);
    }
  }
}

// As Target::write, a cell that holds neither its old bits nor its new ones is left alone.
template <typename Cell>
void write(const WriteTask& task, WriteMode mode, Address is_foreign) {
  const ChangeList changes = task.changes;
  const bool is_forward = mode == WriteMode::kForward;
  const Address from = is_forward ? changes.old_cells : changes.new_cells;
  const Address to = is_forward ? changes.new_cells : changes.old_cells;
  for (std::uint32_t i = threadIdx.x; i < changes.count; i += kBlockThreads) {
    const std::uint32_t position =
        changes.positions != 0 ? at<std::uint32_t>(changes.positions, i) : i;
    Cell& cell = at<Cell>(task.cells.address, offset_of(task.cells, position));
    const Cell wanted = at<Cell>(to, i);
    if (mode == WriteMode::kRestore || cell == at<Cell>(from, i)) {
      cell = wanted;
    } else if (cell != wanted) {
      at<std::uint32_t>(is_foreign) = 1;
    }
  }
}

}  // namespace sparsesync::cuda
