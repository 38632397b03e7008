#pragma once

#include <bit>
#include <cstdint>

// The first half of a cast: the bits of the nearest F32. Freestanding.
namespace sparsesync::kernels {

inline std::uint32_t f32_of_f16(std::uint32_t bits) {
  const std::uint32_t sign = (bits & 0x8000) << 16;
  const std::uint32_t magnitude = bits & 0x7FFF;
  if (magnitude >= 0x7C00) return sign | 0x7F800000 | magnitude << 13;
  if (magnitude >= 0x400) return sign | ((magnitude << 13) + (112U << 23));
  return sign | std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
}

// A NaN is quieted, and keeps its sign and the top of its payload on any processor.
inline std::uint32_t f32_of_f64(std::uint64_t bits) {
  if (bits << 1 > std::uint64_t{0x7FF} << 53) {
    return static_cast<std::uint32_t>(bits >> 63 << 31 | 0x7FC00000 | (bits >> 29 & 0x3FFFFF));
  }
  return std::bit_cast<std::uint32_t>(static_cast<float>(std::bit_cast<double>(bits)));
}

}  // namespace sparsesync::kernels
