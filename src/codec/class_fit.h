#pragma once

#include <array>
#include <cstdint>

#include "kernels/classes.h"

namespace sparsesync {

// For each old exponent, the steps of size one and then the larger ones.
using StepCounts = std::array<std::array<std::uint32_t, 2>, 256>;

// The boundaries that make `total` changes cheapest, or nearly so.
// It uses integers only, so that every machine makes the same choice.
kernels::ClassBoundaries fit_classes(const StepCounts& steps, std::size_t total);

}  // namespace sparsesync
