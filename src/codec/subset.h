#pragma once

#include <cstdint>
#include <span>

#include "codec/bits.h"

// Codes which of `total` items are marked, as Rice-coded gaps between the marked ones, or between
// the others if those are fewer.
namespace sparsesync {

// `marked` ascends.
void put_subset(BitWriter& writer, std::span<const std::uint32_t> marked, std::size_t total);
// `marked` has room for `total` items. Returns the part that is filled.
std::span<std::uint32_t> take_subset(BitReader& reader, std::uint32_t* marked, std::size_t total);

}  // namespace sparsesync
