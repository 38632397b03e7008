#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/raw.h"
#include "base/wire.h"

// Bits fill each byte from its least significant end, and so do the bits of a number.
namespace sparsesync {

[[noreturn]] inline void fail_bad_chunk() {
  fail_damaged("a chunk", "it does not decode");
}

constexpr std::uint64_t low_bits(std::uint64_t value, unsigned count) {
  return value & ((std::uint64_t{1} << count) - 1);
}

inline unsigned width_of(std::uint64_t value) {
  return static_cast<unsigned>(std::bit_width(value));
}

// Between eight bits, and eight bytes that are each 0 or 1.
constexpr std::uint64_t gather_low_bits(std::uint64_t bytes) {
  return bytes * 0x0102040810204080 >> 56;
}
constexpr std::uint64_t spread_to_bytes(std::uint64_t bits) {
  return ((bits & 0x7F) * 0x0002040810204081 & 0x0101010101010101) | bits >> 7 << 56;
}

// The most bits that one unaligned 64-bit access always covers.
inline constexpr unsigned kBitsAtOnce = 56;

inline constexpr std::uint64_t kLastRiceQuotient = 5;

// What BitWriter::put_size takes.
inline std::uint64_t size_code_bits(std::uint64_t value, unsigned order) {
  const std::uint64_t quotient = value >> order;
  if (quotient <= kLastRiceQuotient) return order + 1 + quotient;
  return order + kLastRiceQuotient + 2 * std::uint64_t{width_of(quotient - kLastRiceQuotient)};
}

// The caller provides room for all the bits and eight bytes more.
class BitWriter {
 public:
  explicit BitWriter(std::uint8_t* out) : out_(out) {}

  // `value` fits in `count` bits, which is at most kBitsAtOnce.
  void put(std::uint64_t value, unsigned count) {
    pending_ |= value << used_;
    used_ += count;
    store(out_, 0, pending_);
    out_ += used_ / 8;
    pending_ >>= used_ & ~7U;
    used_ %= 8;
  }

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

  [[nodiscard]] std::uint8_t* end() const { return out_ + (used_ + 7) / 8; }

 private:
  std::uint8_t* out_;
  std::uint64_t pending_ = 0;
  unsigned used_ = 0;
};

// Reads untrusted bits. Past the end it sees zeros, which finish() and any unary code reject.
class BitReader {
 public:
  explicit BitReader(Bytes bytes) : bytes_(bytes) {}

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

  void finish() const {
    if (divide_up<std::size_t>(position_, 8) != bytes_.size()) fail_bad_chunk();
  }

  // At least the next kBitsAtOnce bits.
  [[nodiscard]] std::uint64_t peek() const {
    const std::size_t byte = position_ / 8;
    std::uint64_t bits = 0;
    if (byte + 8 <= bytes_.size()) [[likely]] {
      bits = load<std::uint64_t>(bytes_.data() + byte);
    } else {
      for (std::size_t i = byte; i < bytes_.size(); ++i) {
        bits |= std::uint64_t{bytes_[i]} << (8 * (i - byte));
      }
    }
    return bits >> (position_ % 8);
  }

 private:
  std::uint64_t take_wide(unsigned count) {
    const std::uint64_t low = take(std::min(count, 32U));
    return low | take(count - std::min(count, 32U)) << 32;
  }

  // A number of the given width, of which the top bit is not stored.
  std::uint64_t take_below_top_bit(std::uint64_t width) {
    if (width > 64) fail_bad_chunk();
    return std::uint64_t{1} << (width - 1) | take_wide(static_cast<unsigned>(width) - 1);
  }

  std::uint64_t take_unary() {
    for (std::uint64_t zeros = 0; position_ < bytes_.size() * 8; zeros += kBitsAtOnce) {
      const auto run = static_cast<unsigned>(std::countr_zero(peek()));
      if (run < kBitsAtOnce) {
        position_ += run + 1;
        return zeros + run;
      }
      position_ += kBitsAtOnce;
    }
    fail_bad_chunk();
  }

  Bytes bytes_;
  std::size_t position_ = 0;
};

}  // namespace sparsesync
