#include "analyze/precisions.h"

#include <algorithm>
#include <bit>

#include "backend/host/reading.h"
#include "base/raw.h"
#include "tensor/matching.h"

namespace sparsesync {
namespace {

// To nearest even. It has no branch, so that the compiler vectorises it.
std::uint8_t to_e4m3(std::uint32_t bits) {
  constexpr auto kLargest = std::bit_cast<std::int32_t>(448.0F);
  constexpr auto kSmallestNormal = std::bit_cast<std::int32_t>(0x1p-6F);
  // Adding it leaves a subnormal's three bits, rounded, at the low end of a float.
  constexpr float kAligner = 0x1p14F;
  const auto given = static_cast<std::int32_t>(bits & 0x7FFFFFFF);
  const std::int32_t magnitude = std::min(given, kLargest);
  const std::int32_t subnormal =
      std::bit_cast<std::int32_t>(std::bit_cast<float>(magnitude) + kAligner) -
      std::bit_cast<std::int32_t>(kAligner);
  const std::int32_t normal = (magnitude - (120 << 23) + 0x7FFFF + (magnitude >> 20 & 1)) >> 20;
  const std::int32_t is_small = magnitude < kSmallestNormal ? -1 : 0;
  const std::int32_t nan = given > 0x7F800000 ? 0x7F : 0;
  return static_cast<std::uint8_t>((subnormal & is_small) | (normal & ~is_small) | nan |
                                   static_cast<std::int32_t>(bits >> 24 & 0x80));
}

}  // namespace

Bytes round_to(DType precision, Bytes f32_cells, Buffer& scratch) {
  if (precision != DType::kF8E4M3) return cast_to(precision, DType::kF32, f32_cells, scratch);
  const std::size_t count = f32_cells.size() / sizeof(float);
  const std::uint8_t* in = f32_cells.data();
  std::uint8_t* out = room_for(scratch, count);
  for (std::size_t i = 0; i < count; ++i) out[i] = to_e4m3(load<std::uint32_t>(in, i));
  return {out, count};
}

}  // namespace sparsesync
