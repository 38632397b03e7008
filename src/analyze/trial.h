#pragma once

#include <span>

#include "analyze/measurements.h"
#include "tensor/schema.h"

// Tries the codec on one tile, and sends nothing.
namespace sparsesync {

struct Trial {
  std::span<const std::uint32_t> positions;  // Until the thread's next trial. In no order.
  Buffer payload;
  Seconds encoding{0};  // Of this thread's processor time, with the digest.
  Seconds decoding{0};
};

// Does what a publisher and a worker would do with the tile.
Trial try_codec(const TensorSpec& tensor, const Box& tile, Bytes old_cells, Bytes new_cells);

PrecisionTallies try_precisions(Bytes old_f32_cells, Bytes new_f32_cells);

}  // namespace sparsesync
