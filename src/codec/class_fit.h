#pragma once

#include <array>
#include <cstdint>

#include "codec/changes.h"
#include "kernels/classes.h"

namespace sparsesync {

using ExponentCounts = std::array<std::uint32_t, 256>;

// The boundaries that make the positions cheapest, given how many cells of each exponent changed.
// It uses integers only, so that every machine makes the same choice.
kernels::ClassBoundaries fit_classes(const ExponentCounts& changed, const std::uint8_t* exponents,
                                     std::size_t cells);

}  // namespace sparsesync
