#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/bit_codes.h"
#include "kernels/class_boundaries.h"
#include "tensor/cell_format.h"

// Freestanding.
namespace sparsesync {

// For each old exponent, the steps of size one and then the larger ones.
using StepCounts = std::array<std::array<std::uint32_t, 2>, 256>;

// Costs are in bits, as fixed-point numbers.
inline constexpr unsigned kCostFractionBits = 16;

// log2(1 + i / 256), one bit at a time by repeated squaring.
constexpr std::array<std::uint32_t, 257> make_log_table() {
  std::array<std::uint32_t, 257> table{};
  for (std::uint64_t i = 0; i < 256; ++i) {
    std::uint64_t value = (256 + i) << 22;
    for (unsigned bit = kCostFractionBits; bit-- > 0;) {
      value = value * value >> 30;
      const std::uint64_t overflow = value >> 31;
      table[i] |= static_cast<std::uint32_t>(overflow << bit);
      value >>= overflow;
    }
  }
  table[256] = 1U << kCostFractionBits;
  return table;
}

// It uses integers only, so that every machine makes the same choice. The members are scratch
// memory, which a device keeps off its threads' stacks.
class ClassFit {
 public:
  // The boundaries that make `total` changes cheapest, or nearly so.
  kernels::ClassBoundaries fit(const StepCounts& steps, std::size_t total) {
    // Fewer changes would not repay the header.
    if (total < 4) return {};
    std::size_t count = make_bins(steps, total);
    for (std::size_t i = 0; i + 1 < count; ++i) set_loss(i);
    for (; count > 1; --count) {
      std::size_t i = 0;
      for (std::size_t other = 1; other + 1 < count; ++other) {
        if (losses_[other] < losses_[i]) i = other;
      }
      if (count <= kernels::kMostClasses && losses_[i] > kClassPrice) break;
      bins_[i] = join(bins_[i], bins_[i + 1]);
      for (std::size_t next = i + 1; next + 1 < count; ++next) {
        bins_[next] = bins_[next + 1];
        losses_[next] = losses_[next + 1];
      }
      if (i > 0) set_loss(i - 1);
      if (i + 2 < count) set_loss(i);
    }
    kernels::ClassBoundaries boundaries{count};
    for (std::size_t i = 1; i < count; ++i) {
      boundaries.at[i - 1] = static_cast<std::uint8_t>(bins_[i].first);
    }
    return boundaries;
  }

 private:
  // What a class adds to the header.
  static constexpr std::int64_t kClassPrice = 5 << kCostFractionBits;
  static constexpr std::size_t kMostBins = kernels::kBoundarySpan + 1;

  // Neighbouring exponents, from `first` on.
  struct Bin {
    std::size_t first = 0;
    std::uint64_t changed = 0;
    std::uint64_t large = 0;
    std::uint64_t cells = 0;
    std::int64_t cost = 0;

    void set_cost() { cost = subset_cost(changed, cells) + subset_cost(large, changed); }
  };

  static std::int64_t log_of(std::uint64_t n) {
    static constexpr std::array<std::uint32_t, 257> kTable = make_log_table();
    const unsigned whole = width_of(n | 1) - 1;
    const std::uint64_t fraction = low_bits(n << 24 >> whole, 24);
    const std::uint64_t below = kTable[fraction >> 16];
    const std::uint64_t rise = kTable[(fraction >> 16) + 1] - below;
    return static_cast<std::int64_t>((whole << kCostFractionBits) + below +
                                     (rise * low_bits(fraction, 16) >> 16));
  }

  // Of saying which `some` of `all` are.
  static std::int64_t subset_cost(std::uint64_t some, std::uint64_t all) {
    const auto weighted = [](std::uint64_t n) { return static_cast<std::int64_t>(n) * log_of(n); };
    return weighted(all) - weighted(some) - weighted(all - some);
  }

  static Bin join(const Bin& one, const Bin& next) {
    Bin both{one.first, one.changed + next.changed, one.large + next.large, one.cells + next.cells};
    both.set_cost();
    return both;
  }

  // Of joining a bin to the next.
  void set_loss(std::size_t i) {
    losses_[i] = join(bins_[i], bins_[i + 1]).cost - bins_[i].cost - bins_[i + 1].cost;
  }

  // Counting the cells would cost a pass. But weights are spread evenly around zero, so each
  // exponent is taken to have twice the cells of the one below, and the fullest bin to be nearly
  // all changes.
  std::size_t make_bins(const StepCounts& steps, std::size_t total) {
    const auto changed = [&](std::size_t exponent) {
      return steps[exponent][0] + steps[exponent][1];
    };
    // The first exponent and the last to have bins of their own. The first also takes the smallest
    // weights, of which nearly all change, and the last those at which next to nothing did.
    std::size_t last = steps.size() - 1;
    for (std::size_t above = changed(last - 1) + changed(last); last > 1 && above <= total / 512;) {
      above += changed(--last - 1);
    }
    std::size_t first = 0;
    for (std::size_t below = changed(0); first < last && below <= total / 24;)
      below += changed(++first);
    first = std::max(first + kMostBins - 1, last) - (kMostBins - 1);

    std::uint64_t unit = 1;
    const std::size_t count = last - first + 1;
    for (std::size_t i = 0; i < count; ++i) {
      Bin& bin = bins_[i] = {first + i};
      const std::size_t end = i + 1 == count ? steps.size() : bin.first + 1;
      for (std::size_t exponent = i == 0 ? 0 : bin.first; exponent < end; ++exponent) {
        bin.changed += changed(exponent);
        bin.large += steps[exponent][1];
      }
      unit = std::max(unit, (bin.changed * 9 / 8 >> std::max<std::size_t>(i, 1)) + 1);
    }
    for (std::size_t i = 0; i < count; ++i) {
      bins_[i].cells =
          std::min<std::uint64_t>(unit << std::max<std::size_t>(i, 1),
                                  std::max<std::uint64_t>(bins_[i].changed, kTileCells / 3));
      bins_[i].set_cost();
    }
    return count;
  }

  std::array<Bin, kMostBins> bins_;
  std::array<std::int64_t, kMostBins> losses_{};
};

}  // namespace sparsesync
