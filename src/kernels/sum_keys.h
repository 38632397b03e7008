#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

// Word i of a tensor is weighted by block_keys(i / 1024) times the word key of i % 1024.
// Freestanding.
namespace sparsesync::kernels {

inline constexpr std::size_t kBlockWords = 1024;
inline constexpr std::size_t kSumLanes = 4;

using SumLanes = std::array<std::uint32_t, kSumLanes>;

// Output n of SplitMix64, seeded with zero.
constexpr std::uint64_t splitmix64(std::uint64_t n) {
  std::uint64_t z = (n + 1) * 0x9E3779B97F4A7C15;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
  return z ^ (z >> 31);
}

constexpr SumLanes block_keys(std::uint64_t block) {
  const std::uint64_t low = splitmix64(kBlockWords + 2 * block);
  const std::uint64_t high = splitmix64(kBlockWords + 2 * block + 1);
  return {static_cast<std::uint32_t>(low) | 1, static_cast<std::uint32_t>(low >> 32) | 1,
          static_cast<std::uint32_t>(high) | 1, static_cast<std::uint32_t>(high >> 32) | 1};
}

// One lane's key, of the output of splitmix64 for the word's number within its block.
constexpr std::int16_t word_key(std::uint64_t mixed, std::size_t lane) {
  return static_cast<std::int16_t>(mixed >> (16 * lane) | 1);
}

}  // namespace sparsesync::kernels
