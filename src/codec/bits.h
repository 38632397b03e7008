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

// The most bits that one unaligned 64-bit access always covers.
inline constexpr unsigned kBitsAtOnce = 56;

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
    for (; zeros >= 32; zeros -= 32) put(0, 32);
    put(std::uint64_t{1} << zeros, static_cast<unsigned>(zeros) + 1);
    put(low_bits(value, 32), std::min(count, 32U));
    put(value >> 32, count - std::min(count, 32U));
  }

  void put_rice(std::uint32_t value, unsigned order) {
    put_unary_and(value >> order, value, order);
  }

  // The width of value >> order in unary, then the bits that the width does not imply.
  void put_elias(std::uint64_t value, unsigned order) {
    const unsigned width = width_of(value >> order);
    put_unary_and(width, value, order + std::max(width, 1U) - 1);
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

  std::uint64_t take_rice(unsigned order) {
    const std::uint64_t bits = peek();
    const auto zeros = static_cast<unsigned>(std::countr_zero(bits));
    if (zeros + order < kBitsAtOnce) [[likely]] {
      position_ += zeros + 1 + order;
      return std::uint64_t{zeros} << order | low_bits(bits >> (zeros + 1), order);
    }
    const std::uint64_t high = take_unary() << order;
    return high | take(order);
  }

  std::uint64_t take_elias(unsigned order) {
    const std::uint64_t width = take_unary();
    if (width + order > 64) fail_bad_chunk();
    const unsigned count = order + std::max(static_cast<unsigned>(width), 1U) - 1;
    std::uint64_t value = take(std::min(count, kBitsAtOnce));
    if (count > kBitsAtOnce) value |= take(count - kBitsAtOnce) << kBitsAtOnce;
    return value | std::uint64_t{width != 0} << count;
  }

  void finish() const {
    if (divide_up<std::size_t>(position_, 8) != bytes_.size()) fail_bad_chunk();
  }

 private:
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
