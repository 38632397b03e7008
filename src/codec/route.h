#pragma once

#include <cstdint>

// How a payload starts. Freestanding.
namespace sparsesync {

enum class Route : std::uint8_t { kSparse = 0, kSteps = 1, kPlanes = 2, kRaw = 3 };

// In the first two routes, one more bit then says whether exponents are used.
inline constexpr unsigned kRouteBits = 2;

}  // namespace sparsesync
