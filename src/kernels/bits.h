#pragma once

#include <cstdint>

#include "base/raw.h"
#include "base/wire.h"
#include "kernels/bit_codes.h"

// Bit streams in host memory.
namespace sparsesync {

[[noreturn]] inline void fail_bad_chunk() {
  fail_damaged("a chunk", "it does not decode");
}

// Between eight bits, and eight bytes that are each 0 or 1.
constexpr std::uint64_t gather_low_bits(std::uint64_t bytes) {
  return bytes * 0x0102040810204080 >> 56;
}
constexpr std::uint64_t spread_to_bytes(std::uint64_t bits) {
  return ((bits & 0x7F) * 0x0002040810204081 & 0x0101010101010101) | bits >> 7 << 56;
}

// The caller provides room for all the bits and eight bytes more.
class ByteOutput {
 public:
  explicit ByteOutput(std::uint8_t* out) : out_(out) {}

  void put(std::uint64_t value, unsigned count) {
    pending_ |= value << used_;
    used_ += count;
    store(out_, 0, pending_);
    out_ += used_ / 8;
    pending_ >>= used_ & ~7U;
    used_ %= 8;
  }

  [[nodiscard]] std::uint8_t* end() const { return out_ + (used_ + 7) / 8; }

 private:
  std::uint8_t* out_;
  std::uint64_t pending_ = 0;
  unsigned used_ = 0;
};

class ByteInput {
 public:
  explicit ByteInput(Bytes bytes) : bytes_(bytes) {}

  [[nodiscard]] std::size_t bytes() const { return bytes_.size(); }
  [[noreturn]] static void reject() { fail_bad_chunk(); }

  [[nodiscard]] std::uint64_t bits_at(std::size_t position) const {
    const std::size_t byte = position / 8;
    std::uint64_t bits = 0;
    if (byte + 8 <= bytes_.size()) [[likely]] {
      bits = load<std::uint64_t>(bytes_.data() + byte);
    } else {
      for (std::size_t i = byte; i < bytes_.size(); ++i) {
        bits |= std::uint64_t{bytes_[i]} << (8 * (i - byte));
      }
    }
    return bits >> (position % 8);
  }

 private:
  Bytes bytes_;
};

using BitWriter = CodeWriter<ByteOutput>;
using BitReader = CodeReader<ByteInput>;

}  // namespace sparsesync
