#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "tensor/matching.h"

namespace sparsesync {

// The blocks into which a publisher cuts one tensor. They are numbered in row-major order.
class CutGrid {
 public:
  // For each dimension, offsets that ascend strictly from zero to its size.
  explicit CutGrid(std::vector<Shape> edges) : edges_(std::move(edges)) {}

  [[nodiscard]] const std::vector<Shape>& edges() const { return edges_; }
  // It stops counting above limits::kCutBlocks.
  [[nodiscard]] std::uint64_t count() const;
  // The smallest box of whole blocks around one that has cells.
  [[nodiscard]] Box hull(const Box& box) const;
  // Calls visit(block, piece) for each block that the box touches, in order.
  void for_each_piece(const Box& box, const std::function<void(std::size_t, Box)>& visit) const;
  // How far along the cuts a piece's block starts, from 0 to 1.
  [[nodiscard]] double place_of(const Box& piece) const;

 private:
  std::vector<Shape> edges_;
};

// The cuts of every tensor of a schema. The blocks of all the cut tensors are numbered in turn.
class Cuts {
 public:
  // Adds the next tensor, which a grid of one block leaves uncut.
  void add(const CutGrid& grid);
  void add_uncut();

  [[nodiscard]] std::size_t size() const { return grids_.size(); }
  // Null for an uncut tensor. Tensors that are cut alike share a grid.
  [[nodiscard]] const CutGrid* grid(std::size_t tensor) const { return grids_[tensor].get(); }
  [[nodiscard]] std::size_t first_block(std::size_t tensor) const { return first_blocks_[tensor]; }
  [[nodiscard]] std::size_t block_count() const { return first_blocks_.back(); }

 private:
  std::map<std::vector<Shape>, std::shared_ptr<const CutGrid>> distinct_;
  std::vector<std::shared_ptr<const CutGrid>> grids_;
  std::vector<std::size_t> first_blocks_ = {0};
};

// The parts in pieces that each lie within one block. Null cuts leave them as they are.
std::vector<Part> cut_parts(std::vector<Part> parts, const Cuts* cuts);

}  // namespace sparsesync
