#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

// The format's codes for numbers, over any store of bits. Bits fill each byte from its least
// significant end, and so do the bits of a number. Freestanding.
namespace sparsesync {

constexpr std::uint64_t low_bits(std::uint64_t value, unsigned count) {
  return value & ((std::uint64_t{1} << count) - 1);
}

inline unsigned width_of(std::uint64_t value) {
  return static_cast<unsigned>(std::bit_width(value));
}

// The most bits that one unaligned 64-bit access always covers.
inline constexpr unsigned kBitsAtOnce = 56;

inline constexpr std::uint64_t kLastRiceQuotient = 5;

// What CodeWriter::put_size takes.
inline std::uint64_t size_code_bits(std::uint64_t value, unsigned order) {
  const std::uint64_t quotient = value >> order;
  if (quotient <= kLastRiceQuotient) return order + 1 + quotient;
  return order + kLastRiceQuotient + 2 * std::uint64_t{width_of(quotient - kLastRiceQuotient)};
}

// Output::put(value, count) appends a value that fits in `count` bits, at most kBitsAtOnce.
template <typename Output>
class CodeWriter : public Output {
 public:
  using Output::Output;
  using Output::put;

  // `zeros` zero bits, a one, then the low `count` bits of `value`, which is at most 63.
  void put_unary_and(std::uint64_t zeros, std::uint64_t value, unsigned count) {
    value = low_bits(value, count);
    if (zeros + count < kBitsAtOnce) [[likely]] {
      put((value << 1 | 1) << zeros, static_cast<unsigned>(zeros) + 1 + count);
      return;
    }
    put_zeros(zeros);
    put(1, 1);
    put(low_bits(value, 32), std::min(count, 32U));
    put(value >> 32, count - std::min(count, 32U));
  }

  void put_zeros(std::uint64_t zeros) {
    for (; zeros >= 32; zeros -= 32) put(0, 32);
    put(0, static_cast<unsigned>(zeros));
  }

  // A Rice code that turns into an Elias code, so that an outlier stays cheap.
  void put_size(std::uint64_t value, unsigned order) {
    if (value >> order <= kLastRiceQuotient) [[likely]] {
      put_unary_and(value >> order, value, order);
      return;
    }
    value -= kLastRiceQuotient << order;
    const unsigned width = width_of(value >> order);
    put_unary_and(kLastRiceQuotient + width, value, order + width - 1);
  }

  // The value's width in unary, then the bits that the width does not imply.
  void put_elias(std::uint64_t value) {
    put_unary_and(width_of(value), value, width_of(value / 2));
  }
};

// Reads untrusted bits. Past the end it sees zeros, which finish() and any unary code reject.
// Input has bytes(), bits_at(position) and reject(). The host's reject() throws. A device's
// returns, so whatever calls it must go on with values that are safe.
template <typename Input>
class CodeReader : public Input {
 public:
  using Input::bytes;
  using Input::Input;
  using Input::reject;

  std::uint64_t take(unsigned count) {
    const std::uint64_t value = low_bits(peek(), count);
    position_ += count;
    return value;
  }

  std::uint64_t take_size(unsigned order) {
    const std::uint64_t bits = peek();
    const auto zeros = static_cast<unsigned>(std::countr_zero(bits | 1U << 31));
    if (zeros <= kLastRiceQuotient && zeros + order < kBitsAtOnce) [[likely]] {
      position_ += zeros + 1 + order;
      return std::uint64_t{zeros} << order | low_bits(bits >> (zeros + 1), order);
    }
    const std::uint64_t quotient = take_unary();
    if (quotient <= kLastRiceQuotient) return quotient << order | take_wide(order);
    return (kLastRiceQuotient << order) + take_below_top_bit(order + quotient - kLastRiceQuotient);
  }

  std::uint64_t take_elias() {
    const std::uint64_t width = take_unary();
    return width == 0 ? 0 : take_below_top_bit(width);
  }

  void skip(std::size_t count) { position_ += count; }
  [[nodiscard]] std::size_t position() const { return position_; }

  void finish() {
    if ((position_ + 7) / 8 != bytes()) reject();
  }

  // At least the next kBitsAtOnce bits.
  [[nodiscard]] std::uint64_t peek() const { return Input::bits_at(position_); }

 private:
  std::uint64_t take_wide(unsigned count) {
    const std::uint64_t low = take(std::min(count, 32U));
    return low | take(count - std::min(count, 32U)) << 32;
  }

  // A number of the given width, of which the top bit is not stored.
  std::uint64_t take_below_top_bit(std::uint64_t width) {
    if (width <= 64) {
      return std::uint64_t{1} << (width - 1) | take_wide(static_cast<unsigned>(width) - 1);
    }
    reject();
    return 0;
  }

  std::uint64_t take_unary() {
    for (std::uint64_t zeros = 0; position_ < bytes() * 8; zeros += kBitsAtOnce) {
      const auto run = static_cast<unsigned>(std::countr_zero(peek()));
      if (run < kBitsAtOnce) {
        position_ += run + 1;
        return zeros + run;
      }
      position_ += kBitsAtOnce;
    }
    reject();
    return 0;
  }

  std::size_t position_ = 0;
};

}  // namespace sparsesync
