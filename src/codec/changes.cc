#include "codec/changes.h"

#include <algorithm>
#include <array>

#include "kernels/scan.h"

namespace sparsesync {

void Changes::make_room(std::size_t cells, std::size_t cell_bytes) {
  count = 0;
  room_for(position_room, cells + kernels::kListSlack);
  room_for(old_bits, cells * cell_bytes);
  room_for(new_bits, cells * cell_bytes);
}

void scatter_cells(std::span<const std::uint32_t> positions, const std::uint8_t* bits,
                   std::size_t cell_bytes, std::uint8_t* cells) {
  with_cell_type(cell_bytes, [=]<typename Cell>(Cell) {
    for (std::size_t i = 0; i < positions.size(); ++i)
      store(cells, positions[i], load<Cell>(bits, i));
  });
}

void Changes::apply_to(std::uint8_t* cells, std::size_t cell_bytes) const {
  scatter_cells(positions(), new_bits.data(), cell_bytes, cells);
}

void ChangeScan::start(const CellFormat& format, Bytes old_cells) {
  format_ = format;
  old_cells_ = old_cells;
  scanned_ = 0;
  changes_.make_room(cells(), format.bytes);
  if (format.exponent_mask != 0) room_for(exponents_, cells() + 64);
}

void ChangeScan::add_strip(const std::uint8_t* new_cells) {
  const std::size_t first = scanned_;
  const std::size_t count = std::min(kStripCells, cells() - first);
  const std::uint8_t* old_cells = old_cells_.data() + first * format_.bytes;
  std::array<std::uint64_t, kStripCells / 64> changed;
  kernels::compare_cells(format_, old_cells, new_cells, count, changed.data(),
                         format_.exponent_mask != 0 ? &exponents_[first] : nullptr);
  std::uint32_t* positions = &changes_.position_room[changes_.count];
  const std::size_t found =
      kernels::list_set_bits(changed.data(), divide_up<std::size_t>(count, 64),
                             static_cast<std::uint32_t>(first), positions);
  std::uint8_t* old_bits = changes_.old_bits.data() + changes_.count * format_.bytes;
  std::uint8_t* new_bits = changes_.new_bits.data() + changes_.count * format_.bytes;
  with_cell_type(format_.bytes, [=]<typename Cell>(Cell) {
    for (std::size_t i = 0; i < found; ++i) {
      const std::size_t at = positions[i] - first;
      store(old_bits, i, load<Cell>(old_cells, at));
      store(new_bits, i, load<Cell>(new_cells, at));
    }
  });
  changes_.count += found;
  scanned_ += count;
}

void ChangeScan::run(std::size_t cell_bytes, Bytes old_cells, Bytes new_cells) {
  start({.bytes = cell_bytes}, old_cells);
  while (scanned_ < cells()) add_strip(new_cells.data() + scanned_ * cell_bytes);
}

bool is_dense(const ChangeScan& scan) {
  return scan.changes().count * (2 + scan.format().bytes) > scan.old_cells().size();
}

BlockPatch make_sparse_patch(const Changes& changes, std::size_t cell_bytes) {
  const std::size_t bytes = changes.count * cell_bytes;
  return {.positions = std::vector(changes.position_room.data(),
                                   changes.position_room.data() + changes.count),
          .old_bits = Buffer(changes.old_bits.data(), changes.old_bits.data() + bytes),
          .new_bits = Buffer(changes.new_bits.data(), changes.new_bits.data() + bytes)};
}

BlockPatch make_patch(const ChangeScan& scan, Bytes new_cells) {
  if (!is_dense(scan)) return make_sparse_patch(scan.changes(), scan.format().bytes);
  return {.old_bits = Buffer(scan.old_cells().begin(), scan.old_cells().end()),
          .new_bits = Buffer(new_cells.begin(), new_cells.end())};
}

}  // namespace sparsesync
