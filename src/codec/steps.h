#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "codec/bits.h"
#include "tensor/dtype.h"

namespace sparsesync {

inline constexpr unsigned kPivotBits = 9;

// A step is the distance from the old value to the new one in value order, modulo 2^width, so
// every pair of bit patterns has one.
template <typename Cell>
class Steps {
 public:
  static constexpr int kBits = 8 * sizeof(Cell);

  // A format with no exponent mask gives every cell the exponent zero.
  explicit Steps(const CellFormat& format)
      : flip_(format.sign_magnitude ? static_cast<Cell>(~Cell{0}) >> 1 : 0),
        shift_(format.exponent_shift),
        mask_(format.exponent_mask) {}

  [[nodiscard]] Cell between(Cell from, Cell to) const { return ordinal(to) - ordinal(from); }
  [[nodiscard]] Cell after(Cell from, Cell step) const { return ordinal(ordinal(from) + step); }
  [[nodiscard]] int exponent(Cell cell) const { return static_cast<int>(cell >> shift_ & mask_); }

  // An update of a given size is twice as many steps at each lower exponent.
  [[nodiscard]] static unsigned order(int pivot, int exponent) {
    return static_cast<unsigned>(std::clamp(pivot - exponent, 0, kBits - 1));
  }

  // All ones for a negative step, or else zero.
  static Cell sign_fill(Cell step) {
    return static_cast<Cell>(static_cast<std::make_signed_t<Cell>>(step) >> (kBits - 1));
  }
  static Cell negate_if(Cell value, Cell fill) { return (value ^ fill) - fill; }

 private:
  // Its own inverse.
  [[nodiscard]] Cell ordinal(Cell cell) const { return cell ^ (sign_fill(cell) & flip_); }

  Cell flip_;
  int shift_;
  Cell mask_;
};

// Picks the pivot at which about half of the values are below 2^order.
class PivotFit {
 public:
  void add(std::uint64_t value, int exponent) {
    total_ += width_of(value) + static_cast<unsigned>(exponent);
    ++count_;
  }
  [[nodiscard]] int pivot() const {
    return count_ == 0 ? 0 : static_cast<int>((total_ + count_ * 2 / 8) / count_);
  }

 private:
  std::uint64_t total_ = 0;
  std::uint64_t count_ = 0;
};

}  // namespace sparsesync
