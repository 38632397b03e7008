#include <memory>

#include "base/thread_scratch.h"
#include "codec/boundaries.h"
#include "codec/sparse_route.h"
#include "codec/steps.h"
#include "codec/subset.h"
#include "kernels/ranks.h"
#include "kernels/sheets.h"

namespace sparsesync {
namespace {

ClassStarts take_positions(BitReader& reader, const CellFormat& format, Bytes old_cells,
                           const ClassBoundaries& boundaries, CachePrefetch& ahead,
                           std::uint32_t* positions) {
  thread_local auto& index = make_thread_scratch<kernels::ClassIndex>();
  const bool is_classed = boundaries.classes > 1;
  if (is_classed) kernels::index_classes(format, old_cells, boundaries, ahead, index);
  SubsetCoder subsets;
  ClassStarts starts{};
  for (std::size_t cls = 0; cls < boundaries.classes; ++cls) {
    const std::span<std::uint32_t> cells =
        subsets.take(reader, positions + starts[cls],
                     is_classed ? index.counts[cls].size : old_cells.size() / format.bytes,
                     span_of(boundaries, cls));

    if (is_classed) kernels::ranks_to_places(index, cls, cells);
    starts[cls + 1] = starts[cls] + static_cast<std::uint32_t>(cells.size());
  }
  const std::size_t count = old_cells.size() / format.bytes;
  for (std::uint32_t& cell : std::span(positions, starts[boundaries.classes]))
    cell = kernels::position_of(cell, count);
  return starts;
}

// Takes every step to be one long.
template <typename Cell>
void take_signs(BitReader& reader, const Steps<Cell> coding, const std::uint8_t* old_cells,
                Changes& changes) {
  const std::span<const std::uint32_t> positions = changes.positions();
  std::uint8_t* old_bits = changes.old_bits.data();
  std::uint8_t* new_bits = changes.new_bits.data();
  for (std::size_t i = 0; i < positions.size(); ++i)
    store(old_bits, i, load<Cell>(old_cells, positions[i]));
  BitReader local = reader;
  std::array<std::uint8_t, 256> signs;
  for (std::size_t first = 0; first < positions.size(); first += signs.size()) {
    const std::size_t count = std::min(signs.size(), positions.size() - first);
    for (std::size_t i = 0; i < count; i += 8) {
      store(&signs[i], 0, spread_to_bytes(local.take(std::min<unsigned>(8, count - i))));
    }
    for (std::size_t i = 0; i < count; ++i) {
      const auto step = static_cast<Cell>(1 - 2 * signs[i]);
      store(new_bits, first + i, coding.after(load<Cell>(old_bits, first + i), step));
    }
  }
  reader = local;
}

// Corrects the steps that are longer.
template <typename Cell>
void take_sizes(BitReader& reader, const Steps<Cell> coding, const ClassBoundaries& boundaries,
                const ClassStarts& starts, Changes& changes) {
  const std::size_t classes = reader.take(width_of(boundaries.classes));
  if (classes == 0) return;
  if (classes > boundaries.classes) fail_bad_chunk();
  SubsetCoder subsets;
  thread_local auto& scratch = make_thread_scratch<std::vector<std::uint32_t>>();
  std::uint32_t* large = room_for(scratch, changes.count);
  std::size_t count = 0;
  for (std::size_t cls = 0; cls < classes; ++cls) {
    const std::span<std::uint32_t> found = subsets.take(
        reader, large + count, starts[cls + 1] - starts[cls], span_of(boundaries, cls));
    for (std::uint32_t& change : found) change += starts[cls];
    count += found.size();
  }
  const std::uint8_t* old_bits = changes.old_bits.data();
  std::uint8_t* new_bits = changes.new_bits.data();
  BitReader local = reader;
  const auto pivot = static_cast<int>(local.take(kPivotBits));
  for (const std::uint32_t i : std::span(large, count)) {
    const auto old_cell = load<Cell>(old_bits, i);
    const Cell fill = Steps<Cell>::sign_fill(coding.between(old_cell, load<Cell>(new_bits, i)));
    const auto size = static_cast<Cell>(
        local.take_size(Steps<Cell>::order(pivot, coding.exponent(old_cell))) + 2);
    store(new_bits, i, coding.after(old_cell, Steps<Cell>::negate_if(size, fill)));
  }
  reader = local;
}

}  // namespace

void take_sparse(BitReader& reader, const CellFormat& format, Bytes old_cells, CachePrefetch& ahead,
                 Changes& changes) {
  const ClassBoundaries boundaries = take_boundaries(reader);
  if (boundaries.classes > 1 && format.exponent_mask == 0) fail_bad_chunk();
  const ClassStarts starts =
      take_positions(reader, format, old_cells, boundaries, ahead, changes.position_room.data());
  changes.count = starts[boundaries.classes];
  with_cell_type(format.bytes, [&]<typename Cell>(Cell) {
    take_signs(reader, Steps<Cell>(format), old_cells.data(), changes);
    take_sizes(reader, Steps<Cell>(format), boundaries, starts, changes);
  });
}

}  // namespace sparsesync
