#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/raw.h"
#include "kernels/scan.h"
#include "sparsesync/weights.h"
#include "tensor/dtype.h"

namespace sparsesync {

using kernels::CachePrefetch;

// Writes the ith of `bits` into the cell at the ith position.
void scatter_cells(std::span<const std::uint32_t> positions, const std::uint8_t* bits,
                   std::size_t cell_bytes, std::uint8_t* cells);

// The changed cells of a chunk. The vectors are scratch memory, of which `count` items are in use.
struct Changes {
  std::size_t count = 0;
  std::vector<std::uint32_t> position_room;
  Buffer old_bits;
  Buffer new_bits;

  void make_room(std::size_t cells, std::size_t cell_bytes);
  [[nodiscard]] std::span<const std::uint32_t> positions() const {
    return {position_room.data(), count};
  }
  // Writes the new bits into a chunk's cells.
  void apply_to(std::uint8_t* cells, std::size_t cell_bytes) const;
};

// Finds a chunk's changes a strip at a time, so that the caller can cast and digest each strip
// while it is in L1.
class ChangeScan {
 public:
  static constexpr std::size_t kStripCells = kernels::kStripCells;
  static constexpr std::size_t kPasses = 2;  // For CachePrefetch.

  void start(const CellFormat& format, Bytes old_cells);
  // The next kStripCells new cells, or all that are left. They follow the last ones in memory.
  void add_strip(const std::uint8_t* new_cells, CachePrefetch& ahead);
  // The whole chunk at once.
  void run(const CellFormat& format, Bytes old_cells, Bytes new_cells);

  [[nodiscard]] const CellFormat& format() const { return format_; }
  [[nodiscard]] std::size_t cells() const { return old_cells_.size() / format_.bytes; }
  [[nodiscard]] Bytes old_cells() const { return old_cells_; }
  [[nodiscard]] bool has_nearly_all_changed() const {
    return is_nearly_all(changes_.count, cells());
  }
  // In order of place. If nearly all have changed, only the count is good.
  [[nodiscard]] const Changes& changes() const { return changes_; }

 private:
  static bool is_nearly_all(std::size_t some, std::size_t all) { return some > all - all / 8; }
  void scan_strip(const std::uint8_t* new_cells, CachePrefetch& ahead);

  CellFormat format_;
  Bytes old_cells_;
  std::size_t scanned_ = 0;
  bool is_listing_ = true;
  Changes changes_;
};

// Whether listing the changed cells would take more room than all the cells do.
inline bool is_dense(std::size_t changed, std::size_t cells, std::size_t cell_bytes) {
  return changed * (2 + cell_bytes) > cells * cell_bytes;
}
[[nodiscard]] bool is_dense(const ChangeScan& scan);

// Both leave the shard and the box unset. There is at least one change.
BlockPatch make_sparse_patch(const Changes& changes, std::size_t cell_bytes);
BlockPatch make_patch(const ChangeScan& scan, Bytes new_cells);

}  // namespace sparsesync
