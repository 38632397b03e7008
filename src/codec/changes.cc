#include "codec/changes.h"

#include <algorithm>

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
  is_listing_ = true;
  changes_.make_room(cells(), format.bytes);
}

void ChangeScan::add_strip(const std::uint8_t* new_cells, CachePrefetch& ahead) {
  const std::size_t first = scanned_;
  scan_strip(new_cells, ahead);
  // Listing would take most of the time, and likely be of no use.
  if (first == 0) is_listing_ = !is_nearly_all(changes_.count, scanned_);
  if (scanned_ < cells() || is_listing_ || has_nearly_all_changed()) return;
  const std::uint8_t* all_new_cells = new_cells - first * format_.bytes;
  start(format_, old_cells_);
  while (scanned_ < cells()) scan_strip(all_new_cells + scanned_ * format_.bytes, ahead);
}

void ChangeScan::scan_strip(const std::uint8_t* new_cells, CachePrefetch& ahead) {
  const std::size_t count = std::min(kStripCells, cells() - scanned_);
  const std::size_t width = format_.bytes;
  kernels::ChangeLists lists{};
  if (is_listing_) {
    lists = {&changes_.position_room[changes_.count],
             changes_.old_bits.data() + changes_.count * width,
             changes_.new_bits.data() + changes_.count * width};
  }
  changes_.count += kernels::find_changes(width, &old_cells_[scanned_ * width], new_cells, count,
                                          static_cast<std::uint32_t>(scanned_), lists, ahead);
  scanned_ += count;
}

void ChangeScan::run(const CellFormat& format, Bytes old_cells, Bytes new_cells) {
  start(format, old_cells);
  CachePrefetch ahead(old_cells, new_cells, kPasses, 0);
  while (scanned_ < cells()) add_strip(new_cells.data() + scanned_ * format.bytes, ahead);
}

bool is_dense(const ChangeScan& scan) {
  return is_dense(scan.changes().count, scan.cells(), scan.format().bytes);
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
