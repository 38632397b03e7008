#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace sparsesync::kernels {

// Quantizing BF16 values to FP8 E4M3, with the arithmetic of vLLM's quantizers. A block's *peak* is
// its largest magnitude, as BF16 bits. Freestanding.

enum class ScaleRule : std::uint8_t { kBlock, kBlockPowerOfTwo, kChannel, kMicroscaling };
enum class ScaleType : std::uint8_t { kF32, kBF16, kExponent };

struct Fp8Format {
  ScaleRule rule = ScaleRule::kBlock;
  ScaleType type = ScaleType::kF32;

  // Otherwise values are multiplied by the scale's reciprocal, which rounds a few differently.
  [[nodiscard]] bool divides() const { return rule == ScaleRule::kChannel; }
};

inline constexpr float kLargestE4M3 = 448.0F;
inline constexpr std::int32_t kLargestE4M3Bits = 0x43E00000;
inline constexpr std::int32_t kSmallestNormalE4M3Bits = 0x3C800000;
// Adding it leaves a subnormal's three bits, rounded, at the low end of a float.
inline constexpr float kSubnormalAligner = 0x1p14F;

// From F32 bits, to nearest even, and saturating.
inline std::uint8_t to_e4m3(std::uint32_t bits) {
  const auto given = static_cast<std::int32_t>(bits & 0x7FFFFFFF);
  const std::int32_t magnitude = std::min(given, std::int32_t{kLargestE4M3Bits});
  const std::int32_t subnormal =
      std::bit_cast<std::int32_t>(std::bit_cast<float>(magnitude) + kSubnormalAligner) -
      std::bit_cast<std::int32_t>(kSubnormalAligner);
  const std::int32_t normal = (magnitude - (120 << 23) + 0x7FFFF + (magnitude >> 20 & 1)) >> 20;
  const std::int32_t is_small = magnitude < kSmallestNormalE4M3Bits ? -1 : 0;
  // Processors differ in the sign that they give a NaN.
  const std::int32_t is_nan = given > 0x7F800000 ? -1 : 0;
  return static_cast<std::uint8_t>((subnormal & is_small) | (normal & ~is_small) | (is_nan & 0x7F) |
                                   (static_cast<std::int32_t>(bits >> 24 & 0x80) & ~is_nan));
}

// The F32 bits of a block's scale. It is NaN for a block that is not finite, and so are its codes.
inline std::uint32_t scale_bits(std::uint32_t peak, Fp8Format format) {
  constexpr std::uint32_t kSmallestPower = 0x00400000;
  if (peak >= 0x7F80) return 0x7FC00000;
  const auto largest = std::bit_cast<float>(peak << 16);
  float scale = largest / kLargestE4M3;
  if (format.rule == ScaleRule::kChannel) {
    scale = std::max(scale, 1 / (kLargestE4M3 * 512));
  } else if (format.rule != ScaleRule::kMicroscaling) {
    scale = std::max(largest, 1e-4F) / kLargestE4M3;
  }
  const auto bits = std::bit_cast<std::uint32_t>(scale);
  if (format.rule == ScaleRule::kBlockPowerOfTwo || format.rule == ScaleRule::kMicroscaling) {
    return bits <= kSmallestPower ? kSmallestPower : (bits + 0x7FFFFF) & 0x7F800000;
  }
  return format.type == ScaleType::kBF16 ? (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000 : bits;
}

// The cell that a checkpoint has for the scale.
inline std::uint32_t stored_scale(std::uint32_t peak, Fp8Format format) {
  const std::uint32_t bits = scale_bits(peak, format);
  if (format.type == ScaleType::kF32) return bits;
  return bits >> (format.type == ScaleType::kBF16 ? 16 : 23);
}

// What code_of() takes for the block.
inline float operand_of(std::uint32_t peak, Fp8Format format) {
  const auto scale = std::bit_cast<float>(scale_bits(peak, format));
  return format.divides() ? scale : 1 / scale;
}

inline std::uint8_t code_of(std::uint32_t bf16, float operand, bool divides) {
  const auto value = std::bit_cast<float>(bf16 << 16);
  return to_e4m3(std::bit_cast<std::uint32_t>(divides ? value / operand : value * operand));
}

// How a rectangle of a matrix lies in a grid of blocks, whose peaks are row-major.
struct BlockGrid {
  std::uint32_t block_rows = 1;
  std::uint32_t block_columns = 1;
  std::uint32_t pitch = 0;  // Peaks in a row of the grid.
  // The rectangle, from the grid's first cell.
  std::uint32_t top = 0;
  std::uint32_t left = 0;
  std::uint32_t rows = 0;
  std::uint32_t columns = 0;

  // Both take a place within the rectangle.
  [[nodiscard]] std::uint64_t block_at(std::uint32_t row, std::uint32_t column) const {
    return std::uint64_t{(top + row) / block_rows} * pitch + (left + column) / block_columns;
  }
  // The cells from there on that lie in the same row and block.
  [[nodiscard]] std::uint32_t run_at(std::uint32_t column) const {
    return std::min(block_columns - (left + column) % block_columns, columns - column);
  }
};

}  // namespace sparsesync::kernels
