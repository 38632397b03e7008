#pragma once

#include <array>
#include <cstdint>

#include "kernels/bits.h"
#include "kernels/classes.h"

namespace sparsesync {

using kernels::ClassBoundaries;

// Where each class starts among a chunk's changes, once they are sorted by class.
using ClassStarts = std::array<std::uint32_t, kernels::kMostClasses + 1>;

void put_boundaries(BitWriter& writer, const ClassBoundaries& boundaries);
ClassBoundaries take_boundaries(BitReader& reader);

// How many exponents a class spans. The two at the ends count as one.
int span_of(const ClassBoundaries& boundaries, std::size_t cls);

}  // namespace sparsesync
