#include "codec/boundaries.h"

namespace sparsesync {

void put_boundaries(BitWriter& writer, const ClassBoundaries& boundaries) {
  writer.put(boundaries.classes - 1, kernels::kClassBits);
  if (boundaries.classes > 1) writer.put(boundaries.at[0], 8);
  for (std::size_t i = 1; i + 1 < boundaries.classes; ++i) {
    writer.put_elias(boundaries.at[i] - boundaries.at[i - 1] - 1U);
  }
}

ClassBoundaries take_boundaries(BitReader& reader) {
  ClassBoundaries boundaries{reader.take(kernels::kClassBits) + 1};
  if (boundaries.classes == 1) return boundaries;
  boundaries.at[0] = static_cast<std::uint8_t>(reader.take(8));
  if (boundaries.at[0] == 0) fail_bad_chunk();
  const unsigned most = std::min(255, boundaries.at[0] + kernels::kBoundarySpan - 1);
  for (std::size_t i = 1; i + 1 < boundaries.classes; ++i) {
    const std::uint64_t gap = reader.take_elias();
    if (gap >= most - boundaries.at[i - 1]) fail_bad_chunk();
    boundaries.at[i] = static_cast<std::uint8_t>(boundaries.at[i - 1] + gap + 1);
  }
  return boundaries;
}

int span_of(const ClassBoundaries& boundaries, std::size_t cls) {
  const bool is_inner = cls > 0 && cls + 1 < boundaries.classes;
  return is_inner ? boundaries.at[cls] - boundaries.at[cls - 1] : 1;
}

}  // namespace sparsesync
