#pragma once

#include <cstdint>
#include <span>

#include "codec/rarity.h"
#include "kernels/bits.h"

// Codes which of `total` items are marked, as Golomb-coded gaps between the marked ones, or between
// the others if those are fewer.
namespace sparsesync {

// Takes the subsets of one class after another, as RarityCoder does.
class SubsetCoder {
 public:
  // `marked` ascends.
  void put(BitWriter& writer, std::span<const std::uint32_t> marked, std::size_t total, int span);
  // `marked` has room for `total` items. Returns the part that is filled.
  std::span<std::uint32_t> take(BitReader& reader, std::uint32_t* marked, std::size_t total,
                                int span);

 private:
  RarityCoder rarities_;
};

}  // namespace sparsesync
