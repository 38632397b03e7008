#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/bit_codes.h"
#include "kernels/divisor.h"

// How the code of a subset starts. Freestanding.
namespace sparsesync {

// It sets the divisor, and below zero it says that the unmarked items are listed.
struct Rarity {
  static constexpr int kMost = kernels::Divisor::kLast;

  [[nodiscard]] bool lists_others() const { return value < 0; }
  [[nodiscard]] kernels::Divisor divisor() const {
    return kernels::Divisor(static_cast<unsigned>(value < 0 ? -value : value));
  }

  int value = 0;
};

// Takes the subsets of one class after another. Marks are half as common at each higher exponent,
// so each subset's rarity is predicted from the last. `span` is the class's number of exponents.
// Both calls return false for an empty subset, which has no rarity and no gaps.
class RarityCoder {
 public:
  template <typename Writer>
  bool put(Writer& writer, std::size_t marked, std::size_t total, int span, Rarity& rarity) {
    if (marked == 0) {
      writer.put_elias(kEmptyCode);
      expected_ += 2 * span;
      return false;
    }
    rarity = choose(marked, total, expected_ + span);
    writer.put_elias(code_of(rarity, expected_ + span));
    expected_ = rarity.value + span;
    return true;
  }

  template <typename Reader>
  bool take(Reader& reader, int span, Rarity& rarity) {
    const std::uint64_t code = reader.take_elias();
    if (code == kEmptyCode) {
      expected_ += 2 * span;
      return false;
    }
    const auto distance = static_cast<int>(std::min<std::uint64_t>(code / 2, 1 << 15));
    rarity = {expected_ + span + (code % 2 == 0 ? -distance : distance)};
    if (rarity.value < -Rarity::kMost || rarity.value > Rarity::kMost) {
      reader.reject();
      return false;
    }
    expected_ = rarity.value + span;
    return true;
  }

 private:
  static constexpr std::uint64_t kEmptyCode = 1;

  // In 48ths of a bit. A third takes 79 of them, on average.
  static std::size_t estimate(Rarity rarity, std::size_t marked, std::size_t total) {
    const kernels::Divisor divisor = rarity.divisor();
    const std::size_t listed = rarity.lists_others() ? total - marked : marked;
    return listed * (48 * divisor.order + (divisor.has_thirds ? 79 : 0) + 24) +
           (48 * total - 24 * listed) / divisor.value();
  }

  // Zero for the expected rarity, and after kEmptyCode those below and above it by turns.
  static std::uint64_t code_of(Rarity rarity, int expected) {
    const int distance = rarity.value - expected;
    return static_cast<std::uint64_t>(distance > 0 ? 2 * distance + 1 : -2 * distance);
  }

  // The one that makes itself and its subset cheapest.
  static Rarity choose(std::size_t marked, std::size_t total, int expected) {
    const std::size_t listed = std::max<std::size_t>(std::min(marked, total - marked), 1);
    const int near = 2 * static_cast<int>(width_of(total / listed / 2)) - 1;
    Rarity best;
    std::size_t least = ~std::size_t{0};
    const auto consider = [&](Rarity rarity) {
      const std::size_t code_bits = std::max(2 * width_of(code_of(rarity, expected)), 1U);
      const std::size_t cost = estimate(rarity, marked, total) + 48 * code_bits;
      if (cost >= least) return;
      least = cost;
      best = rarity;
    };
    consider({std::clamp(expected, -Rarity::kMost, Rarity::kMost)});
    for (int size = std::max(near - 1, 0); size <= std::min(near + 1, Rarity::kMost); ++size) {
      consider({2 * marked > total ? -size : size});
    }
    return best;
  }

  int expected_ = -5;
};

}  // namespace sparsesync
