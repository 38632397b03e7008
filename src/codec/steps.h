#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <type_traits>

#include "kernels/bit_codes.h"
#include "tensor/cell_format.h"

// Freestanding.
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

// Picks the pivot that codes a sample of the sizes in the fewest bits.
template <typename Cell>
class PivotFit {
 public:
  static constexpr std::size_t kMostSamples = 64;

  // How far apart to take the samples. An odd stride does not keep hitting the same columns.
  static std::size_t stride(std::size_t count) {
    return (count + kMostSamples - 1) / kMostSamples | 1;
  }

  void add(Cell size, int exponent) { samples_[count_++] = {size, exponent}; }

  // Of at least one sample.
  [[nodiscard]] int pivot() const {
    std::size_t total = 0;
    for (std::size_t i = 0; i < count_; ++i) {
      total += width_of(samples_[i].size) + static_cast<unsigned>(samples_[i].exponent);
    }
    int best = static_cast<int>(total / count_);
    std::uint64_t least = cost(best);
    for (int direction = -1; direction <= 1; direction += 2) {
      const int start = best;
      for (int next = best + direction; next >= 0; next += direction) {
        const std::uint64_t bits = cost(next);
        if (bits >= least) break;
        least = bits;
        best = next;
      }
      if (best != start) break;
    }
    return best;
  }

 private:
  struct Sample {
    Cell size;
    int exponent;
  };

  [[nodiscard]] std::uint64_t cost(int pivot) const {
    std::uint64_t bits = 0;
    for (std::size_t i = 0; i < count_; ++i) {
      bits += size_code_bits(samples_[i].size, Steps<Cell>::order(pivot, samples_[i].exponent));
    }
    return bits;
  }

  std::array<Sample, kMostSamples> samples_;
  std::size_t count_ = 0;
};

}  // namespace sparsesync
