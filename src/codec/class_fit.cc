#include "codec/class_fit.h"

#include <algorithm>
#include <utility>

#include "kernels/bits.h"

namespace sparsesync {
namespace {

// Costs are in bits, as fixed-point numbers.
constexpr unsigned kFractionBits = 16;
// What a class adds to the header.
constexpr std::int64_t kClassPrice = 5 << kFractionBits;
constexpr std::size_t kMostBins = kernels::kBoundarySpan + 1;

// log2(1 + i / 256), one bit at a time by repeated squaring.
constexpr auto kLogTable = [] {
  std::array<std::uint32_t, 257> table{};
  for (std::uint64_t i = 0; i < 256; ++i) {
    std::uint64_t value = (256 + i) << 22;
    for (unsigned bit = kFractionBits; bit-- > 0;) {
      value = value * value >> 30;
      const std::uint64_t overflow = value >> 31;
      table[i] |= static_cast<std::uint32_t>(overflow << bit);
      value >>= overflow;
    }
  }
  table[256] = 1U << kFractionBits;
  return table;
}();

std::int64_t log_of(std::uint64_t n) {
  const unsigned whole = width_of(n | 1) - 1;
  const std::uint64_t fraction = low_bits(n << 24 >> whole, 24);
  const std::uint64_t below = kLogTable[fraction >> 16];
  const std::uint64_t rise = kLogTable[(fraction >> 16) + 1] - below;
  return static_cast<std::int64_t>((whole << kFractionBits) + below +
                                   (rise * low_bits(fraction, 16) >> 16));
}

// Of saying which `some` of `all` are.
std::int64_t subset_cost(std::uint64_t some, std::uint64_t all) {
  const auto weighted = [](std::uint64_t n) { return static_cast<std::int64_t>(n) * log_of(n); };
  return weighted(all) - weighted(some) - weighted(all - some);
}

// Neighbouring exponents, from `first` on.
struct Bin {
  std::size_t first = 0;
  std::uint64_t changed = 0;
  std::uint64_t large = 0;
  std::uint64_t cells = 0;
  std::int64_t cost = 0;

  void set_cost() { cost = subset_cost(changed, cells) + subset_cost(large, changed); }
};

Bin join(const Bin& one, const Bin& next) {
  Bin both{one.first, one.changed + next.changed, one.large + next.large, one.cells + next.cells};
  both.set_cost();
  return both;
}

std::int64_t loss_of_joining(const Bin& one, const Bin& next) {
  return join(one, next).cost - one.cost - next.cost;
}

// The first exponent and the last to have bins of their own. The first also takes the smallest
// weights, of which nearly all change, and the last those at which next to nothing did.
std::pair<std::size_t, std::size_t> find_range(const StepCounts& steps, std::size_t total) {
  const auto changed = [&](std::size_t exponent) {
    return steps[exponent][0] + steps[exponent][1];
  };
  std::size_t last = steps.size() - 1;
  for (std::size_t above = changed(last - 1) + changed(last); last > 1 && above <= total / 512;) {
    above += changed(--last - 1);
  }
  std::size_t first = 0;
  for (std::size_t below = changed(0); first < last && below <= total / 24;)
    below += changed(++first);
  return {std::max(first + kMostBins - 1, last) - (kMostBins - 1), last};
}

// Counting the cells would cost a pass. But weights are spread evenly around zero, so each exponent
// is taken to have twice the cells of the one below, and the fullest bin to be nearly all changes.
std::size_t make_bins(const StepCounts& steps, std::size_t total,
                      std::array<Bin, kMostBins>& bins) {
  const auto [first, last] = find_range(steps, total);
  std::uint64_t unit = 1;
  const std::size_t count = last - first + 1;
  for (std::size_t i = 0; i < count; ++i) {
    Bin& bin = bins[i] = {first + i};
    const std::size_t end = i + 1 == count ? steps.size() : bin.first + 1;
    for (std::size_t exponent = i == 0 ? 0 : bin.first; exponent < end; ++exponent) {
      bin.changed += steps[exponent][0] + steps[exponent][1];
      bin.large += steps[exponent][1];
    }
    unit = std::max(unit, (bin.changed * 9 / 8 >> std::max<std::size_t>(i, 1)) + 1);
  }
  for (std::size_t i = 0; i < count; ++i) {
    bins[i].cells =
        std::min<std::uint64_t>(unit << std::max<std::size_t>(i, 1),
                                std::max<std::uint64_t>(bins[i].changed, kTileCells / 3));
    bins[i].set_cost();
  }
  return count;
}

}  // namespace

kernels::ClassBoundaries fit_classes(const StepCounts& steps, std::size_t total) {
  // Fewer changes would not repay the header.
  if (total < 4) return {};
  std::array<Bin, kMostBins> bins;
  std::size_t count = make_bins(steps, total, bins);
  std::array<std::int64_t, kMostBins> losses{};
  for (std::size_t i = 0; i + 1 < count; ++i) losses[i] = loss_of_joining(bins[i], bins[i + 1]);
  for (; count > 1; --count) {
    const auto i = static_cast<std::size_t>(std::min_element(losses.data(), &losses[count - 1]) -
                                            losses.data());
    if (count <= kernels::kMostClasses && losses[i] > kClassPrice) break;
    bins[i] = join(bins[i], bins[i + 1]);
    for (std::size_t next = i + 1; next + 1 < count; ++next) {
      bins[next] = bins[next + 1];
      losses[next] = losses[next + 1];
    }
    if (i > 0) losses[i - 1] = loss_of_joining(bins[i - 1], bins[i]);
    if (i + 2 < count) losses[i] = loss_of_joining(bins[i], bins[i + 1]);
  }
  kernels::ClassBoundaries boundaries{count};
  for (std::size_t i = 1; i < count; ++i) {
    boundaries.at[i - 1] = static_cast<std::uint8_t>(bins[i].first);
  }
  return boundaries;
}

}  // namespace sparsesync
