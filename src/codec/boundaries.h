#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/class_boundaries.h"

// Freestanding.
namespace sparsesync {

using kernels::ClassBoundaries;

// Where each class starts among a chunk's changes, once they are sorted by class.
using ClassStarts = std::array<std::uint32_t, kernels::kMostClasses + 1>;

template <typename Writer>
void put_boundaries(Writer& writer, const ClassBoundaries& boundaries) {
  writer.put(boundaries.classes - 1, kernels::kClassBits);
  if (boundaries.classes > 1) writer.put(boundaries.at[0], 8);
  for (std::size_t i = 1; i + 1 < boundaries.classes; ++i) {
    writer.put_elias(boundaries.at[i] - boundaries.at[i - 1] - 1U);
  }
}

template <typename Reader>
ClassBoundaries take_boundaries(Reader& reader) {
  ClassBoundaries boundaries{reader.take(kernels::kClassBits) + 1};
  if (boundaries.classes == 1) return boundaries;
  boundaries.at[0] = static_cast<std::uint8_t>(reader.take(8));
  if (boundaries.at[0] == 0) reader.reject();
  const unsigned most = std::min(255, boundaries.at[0] + kernels::kBoundarySpan - 1);
  for (std::size_t i = 1; i + 1 < boundaries.classes; ++i) {
    const std::uint64_t gap = reader.take_elias();
    if (gap >= most - boundaries.at[i - 1]) reader.reject();
    boundaries.at[i] = static_cast<std::uint8_t>(boundaries.at[i - 1] + gap + 1);
  }
  return boundaries;
}

// How many exponents a class spans. The two at the ends count as one.
inline int span_of(const ClassBoundaries& boundaries, std::size_t cls) {
  const bool is_inner = cls > 0 && cls + 1 < boundaries.classes;
  return is_inner ? boundaries.at[cls] - boundaries.at[cls - 1] : 1;
}

}  // namespace sparsesync
