#include "codec/class_fit.h"

#include <algorithm>

#include "codec/bits.h"

namespace sparsesync {
namespace {

// Costs are in bits, as fixed-point numbers.
constexpr unsigned kFractionBits = 16;
constexpr std::size_t kBins = 14;
constexpr std::size_t kMostSamples = 2048;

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

std::int64_t n_log_n(std::uint64_t n) {
  if (n == 0) return 0;
  const unsigned whole = width_of(n) - 1;
  const std::uint64_t fraction = low_bits(n << 24 >> whole, 24);
  const std::uint64_t below = kLogTable[fraction >> 16];
  const std::uint64_t rise = kLogTable[(fraction >> 16) + 1] - below;
  return static_cast<std::int64_t>(
      n * ((whole << kFractionBits) + below + (rise * low_bits(fraction, 16) >> 16)));
}

// Running totals over the bins. The first bin takes every exponent up to `lowest`, and the last
// every exponent at which nothing changed.
struct Bins {
  std::size_t lowest = 0;
  std::size_t count = 0;
  std::array<std::uint64_t, kBins + 1> changed{};
  std::array<std::uint64_t, kBins + 1> unchanged{};

  [[nodiscard]] std::int64_t cost(std::size_t first, std::size_t end) const {
    const std::uint64_t marked = changed[end] - changed[first];
    const std::uint64_t others = unchanged[end] - unchanged[first];
    return n_log_n(marked + others) - n_log_n(marked) - n_log_n(others);
  }
};

Bins make_bins(const ExponentCounts& changed, const std::uint8_t* exponents, std::size_t cells) {
  // An odd stride does not keep hitting the same columns.
  const std::size_t stride = cells / kMostSamples | 1;
  ExponentCounts sampled{};
  for (std::size_t i = 0; i < cells; i += stride) ++sampled[exponents[i]];

  // A few outliers must not pull the bins away from the exponents that matter.
  std::uint64_t total = 0;
  for (const std::uint32_t count : changed) total += count;
  std::size_t highest = changed.size() - 1;
  for (std::uint64_t above = changed[highest]; above <= total / 512;) above += changed[--highest];

  Bins bins;
  const std::size_t top = std::min(highest + 1, changed.size() - 1);
  bins.lowest = top - std::min(top, kBins - 1);
  bins.count = top - bins.lowest + 1;
  std::array<std::uint64_t, kBins> all{};
  std::array<std::uint64_t, kBins> marked{};
  for (std::size_t exponent = 0; exponent < changed.size(); ++exponent) {
    const std::size_t bin = std::clamp(exponent, bins.lowest, top) - bins.lowest;
    all[bin] += sampled[exponent] * stride;
    marked[bin] += changed[exponent];
  }
  for (std::size_t bin = 0; bin < bins.count; ++bin) {
    bins.changed[bin + 1] = bins.changed[bin] + marked[bin];
    bins.unchanged[bin + 1] = bins.unchanged[bin] + std::max(all[bin], marked[bin]) - marked[bin];
  }
  return bins;
}

}  // namespace

kernels::ClassBoundaries fit_classes(const ExponentCounts& changed, const std::uint8_t* exponents,
                                     std::size_t cells) {
  const Bins bins = make_bins(changed, exponents, cells);
  // A class costs its header, and the time of one more comparison for each cell.
  auto price = static_cast<std::int64_t>(16 + cells / 8192) << kFractionBits;
  for (;; price *= 2) {
    std::array<std::int64_t, kBins + 1> best{};
    std::array<std::size_t, kBins + 1> last_start{};
    std::array<std::size_t, kBins + 1> classes{};
    for (std::size_t end = 1; end <= bins.count; ++end) {
      best[end] = INT64_MAX;
      for (std::size_t first = 0; first < end; ++first) {
        const std::int64_t cost = best[first] + bins.cost(first, end) + price;
        if (cost >= best[end]) continue;
        best[end] = cost;
        last_start[end] = first;
      }
      classes[end] = classes[last_start[end]] + 1;
    }
    if (classes[bins.count] > kernels::kMostClasses) continue;
    kernels::ClassBoundaries boundaries{classes[bins.count]};
    for (std::size_t start = last_start[bins.count]; start > 0; start = last_start[start]) {
      boundaries.at[classes[start] - 1] = static_cast<std::uint8_t>(bins.lowest + start);
    }
    return boundaries;
  }
}

}  // namespace sparsesync
