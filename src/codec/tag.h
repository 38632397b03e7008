#pragma once

#include <cstdint>

// Freestanding.
namespace sparsesync {

// One word that an encoder keeps for a change: its place or its rank, then whether its step is
// large, its old exponent, and its step's sign.
struct Tag {
  static constexpr unsigned kLargeShift = 20;
  static constexpr unsigned kExponentShift = 21;
  static constexpr unsigned kSignShift = 31;

  static std::uint32_t make(std::uint32_t item, bool is_large, int exponent, std::uint32_t sign) {
    return item | (is_large ? 1U : 0U) << kLargeShift |
           static_cast<std::uint32_t>(exponent) << kExponentShift | sign << kSignShift;
  }
  static std::uint32_t item(std::uint32_t tag) { return tag % (1U << kLargeShift); }
  static std::uint32_t is_large(std::uint32_t tag) { return tag >> kLargeShift & 1; }
  static int exponent(std::uint32_t tag) { return static_cast<int>(tag >> kExponentShift & 0xFF); }
  static std::uint32_t sign(std::uint32_t tag) { return tag >> kSignShift; }
};

}  // namespace sparsesync
