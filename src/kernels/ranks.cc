#include "kernels/ranks.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/ranks.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsesync::kernels::HWY_NAMESPACE {

constexpr std::size_t kGroupWords = ClassIndex::kGroupWords;
constexpr std::size_t kRanksAtOnce = 16;
constexpr std::size_t kBatchRanks = 32 * kRanksAtOnce;

// Picks one class's places out of a word's planes.
class Members {
 public:
  HWY_INLINE explicit Members(std::size_t cls) {
    for (unsigned bit = 0; bit < kClassBits; ++bit) flips_[bit] = (cls >> bit & 1) - 1;
  }

  [[nodiscard]] HWY_INLINE std::uint64_t in(const ClassIndex::Planes& planes) const {
    return (planes[0] ^ flips_[0]) & (planes[1] ^ flips_[1]) & (planes[2] ^ flips_[2]);
  }

 private:
  ClassIndex::Planes flips_;
};

void places_to_ranks(const ClassIndex& index, std::size_t cls, std::span<std::uint32_t> cells) {
  const ClassIndex::Counts& counts = index.counts[cls];
  const Members members(cls);
#pragma GCC unroll 2
  for (std::uint32_t& cell : cells) {
    const std::size_t word = cell / 64;
    const std::uint64_t earlier =
        members.in(index.planes[word]) & ((std::uint64_t{1} << (cell % 64)) - 1);
    cell = static_cast<std::uint32_t>(counts.group[word / kGroupWords] + counts.word[word]) +
           static_cast<std::uint32_t>(hwy::PopCount(earlier));
  }
}

// Walks on from `group` to that of the last of kRanksAtOnce ranks, and notes each one's.
HWY_INLINE void find_groups(const ClassIndex::Counts& counts, std::size_t& group,
                            const std::int32_t* HWY_RESTRICT ranks,
                            std::int32_t* HWY_RESTRICT groups) {
  const hn::CappedTag<std::int32_t, kRanksAtOnce / 2> d;
  for (std::size_t i = 0; i < kRanksAtOnce; i += 2 * hn::Lanes(d)) {
    const std::size_t j = i + hn::Lanes(d);
    const auto low = hn::LoadU(d, ranks + i);
    const auto high = hn::LoadU(d, ranks + j);
    auto low_ahead = hn::Zero(d);
    auto high_ahead = hn::Zero(d);
    while (counts.group[group + 1] <= ranks[j + hn::Lanes(d) - 1]) {
      const auto start = hn::Set(d, counts.group[++group]);
      low_ahead = hn::Add(low_ahead, hn::VecFromMask(d, hn::Gt(start, low)));
      high_ahead = hn::Add(high_ahead, hn::VecFromMask(d, hn::Gt(start, high)));
    }
    const auto last = hn::Set(d, static_cast<std::int32_t>(group));
    hn::StoreU(hn::Add(last, low_ahead), d, groups + i);
    hn::StoreU(hn::Add(last, high_ahead), d, groups + j);
  }
}

// The last of a group's words whose count is at most `rank`.
HWY_INLINE std::size_t find_word(const std::int16_t* counts, std::int16_t rank) {
  std::size_t bytes_above = 0;
#if SPARSESYNC_VECTORS
  const hn::CappedTag<std::int16_t, kGroupWords> d;
  for (std::size_t i = 0; i < kGroupWords; i += hn::Lanes(d)) {
    bytes_above += count_true_bytes(d, hn::Gt(hn::LoadU(d, counts + i), hn::Set(d, rank)));
  }
#else
  for (std::size_t i = 0; i < kGroupWords; ++i) bytes_above += counts[i] > rank ? 2 : 0;
#endif
  return kGroupWords - 1 - bytes_above / 2;
}

HWY_INLINE std::uint32_t nth_set_bit(std::uint64_t bits, std::int32_t n) {
#if SPARSESYNC_BMI
  bits = _pdep_u64(std::uint64_t{1} << n, bits);
#else
  for (; n > 0; --n) bits &= bits - 1;
#endif
  return lowest_bit(bits);
}

// One loop for each level, because the CPU overlaps many short searches but few long ones.
void ranks_to_places(const ClassIndex& index, std::size_t cls, std::span<std::uint32_t> cells) {
  const ClassIndex::Counts& counts = index.counts[cls];
  const Members members(cls);
  std::array<std::int32_t, kBatchRanks + kRanksAtOnce> ranks;
  std::array<std::int32_t, kBatchRanks> found;  // The group, and then the word.
  for (std::size_t group = 0; !cells.empty();) {
    const std::size_t count = std::min(kBatchRanks, cells.size());
    std::copy_n(cells.begin(), count, ranks.begin());
    std::fill_n(&ranks[count], kRanksAtOnce, ranks[count - 1]);
    for (std::size_t i = 0; i < count; i += kRanksAtOnce)
      find_groups(counts, group, &ranks[i], &found[i]);
#pragma GCC unroll 2
    for (std::size_t i = 0; i < count; ++i) {
      const auto first = static_cast<std::uint32_t>(found[i]) * kGroupWords;
      ranks[i] -= counts.group[found[i]];
      found[i] = static_cast<std::int32_t>(
          first + find_word(&counts.word[first], static_cast<std::int16_t>(ranks[i])));
    }
#pragma GCC unroll 2
    for (std::size_t i = 0; i < count; ++i) {
      const auto word = static_cast<std::uint32_t>(found[i]);
      cells[i] =
          64 * word + nth_set_bit(members.in(index.planes[word]), ranks[i] - counts.word[word]);
    }
    cells = cells.subspan(count);
  }
}

}  // namespace sparsesync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsesync::kernels {

HWY_EXPORT(places_to_ranks);
HWY_EXPORT(ranks_to_places);

void places_to_ranks(const ClassIndex& index, std::size_t cls, std::span<std::uint32_t> cells) {
  HWY_DYNAMIC_DISPATCH(places_to_ranks)(index, cls, cells);
}

void ranks_to_places(const ClassIndex& index, std::size_t cls, std::span<std::uint32_t> cells) {
  HWY_DYNAMIC_DISPATCH(ranks_to_places)(index, cls, cells);
}

}  // namespace sparsesync::kernels
#endif
