#pragma once

#include "backend/cuda/kernels/memory.h"
#include "kernels/bit_codes.h"

// Bit streams in device memory, which is reached only by aligned words.
namespace sparsesync::cuda {

// What does not fit is counted and dropped.
class WordOutput {
 public:
  explicit WordOutput(const Array<std::uint64_t>& words) : words_(words) {}

  void put(std::uint64_t value, unsigned count) {
    pending_ |= value << used_;
    if (used_ + count >= 64) {
      store_pending();
      ++next_;
      pending_ = value >> (64 - used_);
    }
    used_ = (used_ + count) % 64;
  }

  // The bytes that were written, or zero if they did not all fit.
  std::uint32_t finish() {
    store_pending();
    return next_ < words_.size ? 8 * next_ + (used_ + 7) / 8 : 0;
  }

 private:
  void store_pending() {
    if (next_ < words_.size) at(words_, next_) = pending_;
  }

  Array<std::uint64_t> words_;
  std::uint32_t next_ = 0;
  std::uint64_t pending_ = 0;
  unsigned used_ = 0;
};

class WordInput {
 public:
  explicit WordInput(const DecodeTask& task) : words_(task.payload), bytes_(task.payload_bytes) {}

  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  void reject() { is_rejected_ = true; }
  [[nodiscard]] bool is_rejected() const { return is_rejected_; }

  [[nodiscard]] std::uint64_t bits_at(std::size_t position) const {
    const auto shift = static_cast<unsigned>(position % 64);
    return word(position / 64) >> shift | word(position / 64 + 1) << 1 << (63 - shift);
  }

 private:
  [[nodiscard]] std::uint64_t word(std::size_t index) const {
    return index < words_.size ? at(words_, static_cast<std::uint32_t>(index)) : 0;
  }

  Array<std::uint64_t> words_;
  std::uint32_t bytes_;
  bool is_rejected_ = false;
};

using WordWriter = CodeWriter<WordOutput>;
using WordReader = CodeReader<WordInput>;

}  // namespace sparsesync::cuda
