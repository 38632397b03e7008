#pragma once

#include "kernels/sum_keys.h"

namespace sparsesync::kernels {

// The same keys twice: for many words of one lane, and for all lanes of one word.
struct WordKeys {
  alignas(64) std::array<std::array<std::int16_t, kBlockWords>, kSumLanes> by_lane{};
  std::array<SumLanes, kBlockWords> by_word{};
};

inline constexpr WordKeys kWordKeys = [] {
  WordKeys keys;
  for (std::size_t word = 0; word < kBlockWords; ++word) {
    for (std::size_t lane = 0; lane < kSumLanes; ++lane) {
      const std::int16_t key = word_key(splitmix64(word), lane);
      keys.by_lane[lane][word] = key;
      keys.by_word[word][lane] = static_cast<std::uint32_t>(key);
    }
  }
  return keys;
}();

}  // namespace sparsesync::kernels
