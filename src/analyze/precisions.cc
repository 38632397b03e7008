#include "analyze/precisions.h"

#include "backend/host/reading.h"
#include "base/raw.h"
#include "kernels/fp8.h"
#include "tensor/matching.h"

namespace sparsesync {

Bytes round_to(DType precision, Bytes f32_cells, Buffer& scratch) {
  if (precision != DType::kF8E4M3) return cast_to(precision, DType::kF32, f32_cells, scratch);
  const std::size_t count = f32_cells.size() / sizeof(float);
  const std::uint8_t* in = f32_cells.data();
  std::uint8_t* out = room_for(scratch, count);
  for (std::size_t i = 0; i < count; ++i) out[i] = kernels::to_e4m3(load<std::uint32_t>(in, i));
  return {out, count};
}

}  // namespace sparsesync
