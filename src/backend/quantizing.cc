#include "backend/quantizing.h"

#include "base/raw.h"
#include "tensor/box.h"
#include "tensor/dtype.h"

namespace sparsesync {

Box Quantizing::touched_by(const Box& cells) const {
  Box blocks = whole_box({0, 0});
  for (std::size_t d = 0; d < 2 && volume(cells.extent) != 0; ++d) {
    blocks.offset[d] = cells.offset[d] / block[d];
    blocks.extent[d] = divide_up(cells.offset[d] + cells.extent[d], block[d]) - blocks.offset[d];
  }
  return blocks;
}

Box Quantizing::owned_by(const Box& cells) const {
  Box blocks = touched_by(cells);
  for (std::size_t d = 0; d < 2 && volume(cells.extent) != 0; ++d) {
    if (cells.offset[d] % block[d] == 0) continue;
    ++blocks.offset[d];
    --blocks.extent[d];
  }
  return blocks;
}

kernels::BlockGrid Quantizing::locate(const Box& cells, const Box& blocks) const {
  const auto narrow = [](std::int64_t size) { return static_cast<std::uint32_t>(size); };
  return {narrow(block[0]),
          narrow(block[1]),
          narrow(blocks.extent[1]),
          narrow(cells.offset[0] - blocks.offset[0] * block[0]),
          narrow(cells.offset[1] - blocks.offset[1] * block[1]),
          narrow(cells.extent[0]),
          narrow(cells.extent[1])};
}

}  // namespace sparsesync
