#pragma once

#include <cstdint>

// The Golomb code of one gap. Freestanding.
namespace sparsesync::kernels {

// Some zeros, a one, and then the tail.
struct GapCode {
  std::uint32_t zeros;
  std::uint32_t tail;
  std::uint32_t tail_bits;
};

// One of 1, 2, 3, 4, 6, 8, 12 and so on: 2^order, or three times that.
struct Divisor {
  static constexpr unsigned kLast = 34;

  explicit Divisor(unsigned number)
      : has_thirds(number != 0 && number % 2 == 0),
        order(has_thirds ? number / 2 - 1 : (number + 1) / 2) {}

  [[nodiscard]] std::uint32_t value() const { return (has_thirds ? 3U : 1U) << order; }

  [[nodiscard]] GapCode code_of(std::uint32_t gap) const {
    const std::uint32_t high = gap >> order;
    const std::uint32_t low = gap - (high << order);
    if (!has_thirds) return {high, low, order};
    const std::uint32_t third = high % 3;
    return {high / 3, third == 0 ? 2 * low : 4 * low + 2 * third - 1, order + (third == 0 ? 1 : 2)};
  }

  // What a code's tail adds to its gap.
  template <typename Reader>
  std::uint64_t take_tail(Reader& reader) const {
    const std::uint64_t third = has_thirds && reader.take(1) == 1 ? 1 + reader.take(1) : 0;
    return (third << order) + reader.take(order);
  }

  // The zeros that end a list, which `rest` items follow.
  [[nodiscard]] std::uint32_t closing_zeros(std::uint32_t rest) const {
    return (rest + value() - 1) / value();
  }

  bool has_thirds;
  unsigned order;
};

}  // namespace sparsesync::kernels
