#pragma once

#include <cstdint>
#include <span>

#include "kernels/bits.h"
#include "kernels/divisor.h"

// Ascending items, as Golomb codes of the gaps between them.
namespace sparsesync::kernels {

// The items are below `total`, which is at most the cells of a tile.
void put_gaps(BitWriter& writer, Divisor divisor, std::span<const std::uint32_t> items,
              std::size_t total);
// `items` has room for `total`. Returns the part that is filled.
std::span<std::uint32_t> take_gaps(BitReader& reader, Divisor divisor, std::uint32_t* items,
                                   std::size_t total);

}  // namespace sparsesync::kernels
