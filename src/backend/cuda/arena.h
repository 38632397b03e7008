#pragma once

#include <algorithm>
#include <bit>
#include <memory>
#include <vector>

#include "backend/cuda/device.h"
#include "base/bounds.h"

namespace sparsesync::cuda {

// Enough for the widest load.
constexpr std::uint64_t aligned(std::uint64_t bytes) {
  return (bytes + 15) / 16 * 16;
}

// Hands out pieces of a few growing blocks, so that a chunk costs no allocation.
class Arena {
 public:
  struct Mark {
    std::size_t block = 0;
    std::uint64_t offset = 0;
    std::uint64_t taken_bytes = 0;
  };

  // allocate(bytes) gives a new block.
  template <typename Allocate>
  Address take(std::uint64_t bytes, Allocate allocate) {
    bytes = aligned(bytes);
    while (next_.block < blocks_.size() && next_.offset + bytes > blocks_[next_.block]->bytes) {
      ++next_.block;
      next_.offset = 0;
    }
    if (next_.block == blocks_.size()) {
      // Sizes repeat, so that an arena that is used again seldom grows again.
      const std::uint64_t usual = kFirstBlockBytes << std::min<std::size_t>(blocks_.size(), 5);
      blocks_.push_back(allocate(std::max(usual, std::bit_ceil(bytes))));
    }
    next_.offset += bytes;
    next_.taken_bytes += bytes;
    return blocks_[next_.block]->address + next_.offset - bytes;
  }

  [[nodiscard]] const Mark& mark() const { return next_; }
  // What was taken after the mark may be handed out again.
  void rewind(const Mark& mark) { next_ = mark; }

 private:
  static constexpr std::uint64_t kFirstBlockBytes = limits::kMiB / 2;

  std::vector<std::shared_ptr<const Memory>> blocks_;
  Mark next_;
};

}  // namespace sparsesync::cuda
