#pragma once

#include <algorithm>

#include "backend/cuda/tasks.h"
#include "kernels/widen.h"

// The rounding of kernels/cast.h for one cell. The hardware's own gives other bits for a NaN.
namespace sparsesync::cuda {

inline constexpr std::uint32_t kF32Infinity = 0x7F800000;

inline std::uint32_t round_to_even(std::uint32_t value, std::uint32_t shift) {
  return (value + (1U << (shift - 1)) - 1 + (value >> shift & 1)) >> shift;
}

inline std::uint32_t narrow_to_f16(std::uint32_t bits) {
  constexpr std::uint32_t kSmallestNormalExponent = 113;
  const std::uint32_t sign = bits >> 16 & 0x8000;
  const std::uint32_t magnitude = bits & 0x7FFFFFFF;
  if (magnitude > kF32Infinity) return sign | 0x7E00 | (magnitude >> 13 & 0x3FF);
  const std::uint32_t exponent = std::min(magnitude >> 23, kSmallestNormalExponent);
  const std::uint32_t rebased = magnitude - (exponent << 23) + (1U << 23);
  const std::uint32_t shift = kSmallestNormalExponent + 13 - std::max(exponent, 100U);
  return sign | std::min(round_to_even(rebased, shift), 0x7C00U);
}

inline std::uint32_t narrow(std::uint32_t bits, Float to) {
  if (to == Float::kF16) return narrow_to_f16(bits);
  return (bits & 0x7FFFFFFF) > kF32Infinity ? 0xFFFF : round_to_even(bits, 16);
}

}  // namespace sparsesync::cuda
