#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

// Freestanding.
namespace sparsesync::kernels {

inline constexpr unsigned kClassBits = 3;
inline constexpr std::size_t kMostClasses = 1 << kClassBits;
// The last boundary is less than this far above the first, so that a byte shuffle finds a class.
inline constexpr int kBoundarySpan = 15;

// A cell's class is the number of boundaries that are at or below its exponent.
struct ClassBoundaries {
  std::size_t classes = 1;
  std::array<std::uint8_t, kMostClasses - 1> at{};  // Ascending from 1; classes - 1 are in use.
};

}  // namespace sparsesync::kernels
