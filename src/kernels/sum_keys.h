#pragma once

#include <array>
#include <cstdint>

#include "kernels/sum.h"

// Word i of a tensor is weighted by block_keys(i / 1024) times the word key of i % 1024.
namespace sparsesync::kernels {

inline constexpr std::size_t kBlockWords = 1024;

using LaneKeys = std::array<std::uint32_t, Sum::kLanes>;

// Output n of SplitMix64, seeded with zero.
constexpr std::uint64_t splitmix64(std::uint64_t n) {
  std::uint64_t z = (n + 1) * 0x9E3779B97F4A7C15;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
  return z ^ (z >> 31);
}

constexpr LaneKeys block_keys(std::uint64_t block) {
  const std::uint64_t low = splitmix64(kBlockWords + 2 * block);
  const std::uint64_t high = splitmix64(kBlockWords + 2 * block + 1);
  return {static_cast<std::uint32_t>(low) | 1, static_cast<std::uint32_t>(low >> 32) | 1,
          static_cast<std::uint32_t>(high) | 1, static_cast<std::uint32_t>(high >> 32) | 1};
}

// The same keys twice: for many words of one lane, and for all lanes of one word.
struct WordKeys {
  alignas(64) std::array<std::array<std::int16_t, kBlockWords>, Sum::kLanes> by_lane{};
  std::array<LaneKeys, kBlockWords> by_word{};
};

inline constexpr WordKeys kWordKeys = [] {
  WordKeys keys;
  for (std::size_t word = 0; word < kBlockWords; ++word) {
    for (std::size_t lane = 0; lane < Sum::kLanes; ++lane) {
      const auto key = static_cast<std::int16_t>(splitmix64(word) >> (16 * lane) | 1);
      keys.by_lane[lane][word] = key;
      keys.by_word[word][lane] = static_cast<std::uint32_t>(key);
    }
  }
  return keys;
}();

}  // namespace sparsesync::kernels
