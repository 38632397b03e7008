#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/classes.h"

// Translates between a cell's place in a chunk and its rank within its class.
namespace sparsesync::kernels {

// Both work in place, on members of one class. Ranks must ascend, and be below its size.
void places_to_ranks(const ClassIndex& index, std::size_t cls, std::span<std::uint32_t> cells);
void ranks_to_places(const ClassIndex& index, std::size_t cls, std::span<std::uint32_t> cells);

}  // namespace sparsesync::kernels
