#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/wire.h"
#include "sparsesync/tensor.h"

namespace sparsesync {

Box whole_box(const Shape& cells);
[[nodiscard]] bool contains(const Box& outer, const Box& inner);
// Absent if they share no cell.
std::optional<Box> intersect(const Box& a, const Box& b);
std::string describe(const Box& box);

std::uint64_t total_volume(std::span<const Box* const> boxes);

// Two of the boxes that share a cell, if any do.
std::optional<std::pair<Box, Box>> find_overlap(std::vector<const Box*> boxes);
// Both throw MismatchError, naming the tensor. A tiling covers each cell exactly once.
void require_disjoint(std::string_view name, std::vector<const Box*> boxes);
void require_tiling(std::string_view name, const Shape& cells, std::span<const Box* const> boxes);

// Copies the cells that two boxes share, from the row-major cells of one to those of the other.
void copy_shared_cells(const Box& from_box, const std::uint8_t* from, const Box& to_box,
                       std::uint8_t* to, std::size_t cell_bytes);

void put_box(Buffer& out, const Box& box);
// Throws CorruptError unless it lies within `outer`.
Box take_box(WireReader& reader, const Box& outer);

Shape row_major_strides(const Shape& extent, std::size_t cell_bytes);

// Where the cells of a box lie in strided memory, with dimensions merged where they can be.
class StridedBox {
 public:
  // `box` lies within `outer`, whose first cell is at offset 0 and whose strides are given.
  StridedBox(const Box& box, const Box& outer, const Shape& strides, std::size_t cell_bytes);
  // The same, for an `outer` that is row-major.
  StridedBox(const Box& box, const Box& outer, std::size_t cell_bytes);

  [[nodiscard]] std::int64_t start() const { return start_; }
  [[nodiscard]] bool is_contiguous() const { return extent_.empty(); }
  [[nodiscard]] std::size_t bytes() const { return runs_ * run_bytes_; }
  // The offset of the cell at a row-major position within the box.
  [[nodiscard]] std::int64_t offset_of(std::size_t position) const;
  // The same for many, which is much faster for the rows of a matrix.
  void offsets_of(std::span<const std::uint32_t> positions,
                  std::vector<std::int64_t>& offsets) const;

  // Calls visit(offset, packed_offset, bytes) for each contiguous run, in row-major order.
  template <typename Visit>
  void for_each_run(Visit visit) const {
    Shape index(extent_.size());
    std::int64_t offset = start_;
    for (std::size_t run = 0; run < runs_; ++run) {
      visit(offset, run * run_bytes_, run_bytes_);
      for (std::size_t d = 0; d < extent_.size(); ++d) {
        offset += strides_[d];
        if (++index[d] < extent_[d]) break;
        offset -= strides_[d] * extent_[d];
        index[d] = 0;
      }
    }
  }

  void gather(const std::uint8_t* memory, std::uint8_t* packed) const;
  void spread(const std::uint8_t* packed, std::uint8_t* memory) const;

 private:
  std::int64_t start_ = 0;
  std::size_t cell_bytes_;
  std::size_t run_bytes_;
  std::size_t runs_ = 1;
  Shape extent_;  // The dimensions outside a run, innermost first.
  Shape strides_;
};

}  // namespace sparsesync
