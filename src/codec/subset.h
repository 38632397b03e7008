#pragma once

#include <cstdint>
#include <span>

#include "kernels/bits.h"

// Codes which of `total` items are marked, as Golomb-coded gaps between the marked ones, or between
// the others if those are fewer.
namespace sparsesync {

// Takes the subsets of one class after another. Marks are half as common at each higher exponent,
// so each subset's rarity is predicted from the last. `span` is the class's number of exponents.
class SubsetCoder {
 public:
  // `marked` ascends.
  void put(BitWriter& writer, std::span<const std::uint32_t> marked, std::size_t total, int span);
  // `marked` has room for `total` items. Returns the part that is filled.
  std::span<std::uint32_t> take(BitReader& reader, std::uint32_t* marked, std::size_t total,
                                int span);

 private:
  int expected_ = -5;
};

}  // namespace sparsesync
