#pragma once

#include "kernels/fp8.h"
#include "sparsesync/tensor.h"

namespace sparsesync {

// How a matrix becomes FP8 codes and a scale for each block.
struct Quantizing {
  kernels::Fp8Format format;
  Shape block;

  // The blocks that have cells of the box, and those whose first cell it has. Boxes that tile a
  // matrix therefore own its blocks between them.
  [[nodiscard]] Box touched_by(const Box& cells) const;
  [[nodiscard]] Box owned_by(const Box& cells) const;
  // Where the cells lie among some blocks that they touch.
  [[nodiscard]] kernels::BlockGrid locate(const Box& cells, const Box& blocks) const;
};

}  // namespace sparsesync
