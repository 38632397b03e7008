#pragma once

#include <cstdint>
#include <span>

#include "kernels/bits.h"

// Ascending items, as Golomb codes of the gaps between them.
namespace sparsesync::kernels {

// One of 1, 2, 3, 4, 6, 8, 12 and so on: 2^order, or three times that.
struct Divisor {
  static constexpr unsigned kLast = 34;

  explicit Divisor(unsigned number)
      : has_thirds(number != 0 && number % 2 == 0),
        order(has_thirds ? number / 2 - 1 : (number + 1) / 2) {}

  [[nodiscard]] std::uint32_t value() const { return (has_thirds ? 3U : 1U) << order; }

  bool has_thirds;
  unsigned order;
};

// The items are below `total`, which is at most the cells of a tile.
void put_gaps(BitWriter& writer, Divisor divisor, std::span<const std::uint32_t> items,
              std::size_t total);
// `items` has room for `total`. Returns the part that is filled.
std::span<std::uint32_t> take_gaps(BitReader& reader, Divisor divisor, std::uint32_t* items,
                                   std::size_t total);

}  // namespace sparsesync::kernels
