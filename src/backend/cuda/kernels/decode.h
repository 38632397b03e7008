#pragma once

#include "backend/cuda/kernels/classes.h"
#include "backend/cuda/kernels/subsets.h"
#include "backend/cuda/kernels/sums.h"
#include "codec/route.h"

// The sparse route's decoder, which is safe on any payload. The first kernel finds which cells
// changed, the host makes room for that many, and the second finds their new values. Thread 0 reads
// the parts of the bit stream that are serial.
namespace sparsesync::cuda {

struct LocateShared {
  ClassIndex index;
  ChunkState state;
  bool is_rejected;
};

inline void take_header(WordReader& reader, const CellFormat& format, ChunkState& state) {
  reader.skip(kRouteBits);
  state.uses_exponents = reader.take(1) != 0 && format.exponent_mask != 0;
  state.boundaries = take_boundaries(reader);
  if (state.boundaries.classes > 1 && !state.uses_exponents) reader.reject();
  if (reader.is_rejected()) state.boundaries = {};
}

template <typename Cell>
void locate(const DecodeTask& task, std::uint32_t& result) {
  auto& shared = shared_of<Kernel::kLocate, LocateShared>();
  ChunkState& state = shared.state;
  WordReader reader(task);
  if (threadIdx.x == 0) take_header(reader, task.format, state);
  __syncthreads();
  const std::size_t classes = state.boundaries.classes;
  if (classes > 1) shared.index.build(task.cells, Steps<Cell>(task.format), state.boundaries);
  if (threadIdx.x == 0) {
    RarityCoder rarities;
    state.starts[0] = 0;
    for (std::size_t cls = 0; cls < classes; ++cls) {
      const std::uint32_t total = classes > 1 ? shared.index.sheets.totals[cls] : task.cells.cells;
      state.starts[cls + 1] = take_subset(reader, rarities, total, span_of(state.boundaries, cls),
                                          0, task.items, state.starts[cls]);
    }
    state.bits_read = static_cast<std::uint32_t>(reader.position());
    shared.is_rejected = reader.is_rejected();
    at<ChunkState>(task.state) = state;
    result = reader.is_rejected() ? kRejected : state.starts[classes];
  }
  __syncthreads();
  if (shared.is_rejected) return;
  std::uint32_t cls = 0;
  for (std::uint32_t i = threadIdx.x; i < state.starts[classes]; i += kBlockThreads) {
    while (state.starts[cls + 1] <= i) ++cls;
    const std::uint32_t rank = at(task.items, i);
    at(task.items, i) = kernels::position_of(classes > 1 ? shared.index.place_of(cls, rank) : rank,
                                             task.cells.cells);
  }
}

// Corrects the steps that are longer than one. It overwrites the task's items.
template <typename Cell>
void take_sizes(WordReader& reader, const DecodeTask& task, const Steps<Cell> coding,
                const Array<Cell> old_cells, const Array<Cell> new_cells) {
  const auto& state = at<ChunkState>(task.state);
  const std::size_t classes = reader.take(width_of(state.boundaries.classes));
  if (classes == 0) return;
  if (classes > state.boundaries.classes) return reader.reject();
  RarityCoder rarities;
  const Array<std::uint32_t> large = task.items;
  std::uint32_t count = 0;
  for (std::size_t cls = 0; cls < classes; ++cls) {
    count = take_subset(reader, rarities, state.starts[cls + 1] - state.starts[cls],
                        span_of(state.boundaries, cls), state.starts[cls], large, count);
  }
  const auto pivot = static_cast<int>(reader.take(kPivotBits));
  for (std::uint32_t next = 0; next < count && !reader.is_rejected(); ++next) {
    const std::uint32_t i = at(large, next);
    const Cell from = at(old_cells, i);
    const Cell fill = Steps<Cell>::sign_fill(coding.between(from, at(new_cells, i)));
    const auto size =
        static_cast<Cell>(reader.take_size(Steps<Cell>::order(pivot, coding.exponent(from))) + 2);
    at(new_cells, i) = coding.after(from, Steps<Cell>::negate_if(size, fill));
  }
}

template <typename Cell>
void step(const DecodeTask& task, const ChangeList changes, Stepped& result) {
  auto& shared = shared_of<Kernel::kStep, Stepped>();
  const auto& state = at<ChunkState>(task.state);
  CellFormat format = task.format;
  if (!state.uses_exponents) format.exponent_mask = 0;
  const Steps<Cell> coding(format);
  const Array<std::uint32_t> positions{changes.positions, changes.count};
  const Array<Cell> old_cells{changes.old_cells, changes.count};
  const Array<Cell> new_cells{changes.new_cells, changes.count};
  WordReader reader(task);
  for (std::uint32_t i = threadIdx.x; i < changes.count; i += kBlockThreads) {
    const std::uint32_t position = at(positions, i) = at(task.items, i);
    const Cell from = at(old_cells, i) = load_cell<Cell>(task.cells, position);
    const bool is_down = (reader.bits_at(state.bits_read + i) & 1) != 0;
    at(new_cells, i) = coding.after(from, static_cast<Cell>(is_down ? -1 : 1));
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    reader.skip(state.bits_read + changes.count);
    take_sizes(reader, task, coding, old_cells, new_cells);
    reader.finish();
    shared = {{}, reader.is_rejected() ? 1U : 0U};
  }
  __syncthreads();
  SumLanes gain{};
  for (std::uint32_t i = threadIdx.x; i < changes.count; i += kBlockThreads) {
    add_change(gain, task.numbers, at(positions, i), at(old_cells, i), at(new_cells, i));
  }
  add_atomically(shared.gain, gain);
  __syncthreads();
  if (threadIdx.x == 0) result = shared;
}

}  // namespace sparsesync::cuda
