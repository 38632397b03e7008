#include "kernels/classes.h"

#include <algorithm>
#include <bit>

#include "base/raw.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/classes.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsesync::kernels::HWY_NAMESPACE {

HWY_INLINE std::uint64_t below_64(const std::uint8_t* exponents, std::uint8_t boundary) {
  std::uint64_t below = 0;
#if SPARSESYNC_VECTORS
  const hn::ScalableTag<std::uint8_t> d;
  for (std::size_t i = 0; i < 64; i += hn::Lanes(d)) {
    below |= mask_bits(d, hn::Lt(hn::LoadU(d, exponents + i), hn::Set(d, boundary))) << i;
  }
#else
  for (std::size_t i = 0; i < 64; ++i) below |= std::uint64_t{exponents[i] < boundary} << i;
#endif
  return below;
}

// Memory would be idle while a chunk is coded, and the next chunk mostly follows this one.
HWY_INLINE void prefetch_past(Bytes cells, std::size_t offset) {
  const auto address = reinterpret_cast<std::uintptr_t>(cells.data()) + cells.size() + offset;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the tensor's end.
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// The class count is a constant so that the boundaries and the counts stay in registers.
template <std::size_t kClasses>
void index_fixed(const std::uint8_t* HWY_RESTRICT exponents, std::size_t count,
                 const ClassBoundaries boundaries, Bytes cells, ClassIndex* HWY_RESTRICT index) {
  if constexpr (kClasses > 2) {
    if (boundaries.classes < kClasses) {
      return index_fixed<kClasses - 1>(exponents, count, boundaries, cells, index);
    }
  }
  const std::size_t words = divide_up<std::size_t>(count, 64);
  std::array<std::int32_t, kClasses> seen{};
  for (std::size_t w = 0; w < words; ++w) {
    prefetch_past(cells, 128 * w);
    prefetch_past(cells, 128 * w + 64);
    std::uint64_t taken = 0;
#pragma GCC unroll 8
    for (std::size_t c = 0; c < kClasses; ++c) {
      const std::uint64_t below =
          c + 1 < kClasses ? below_64(exponents + w * 64, boundaries.at[c]) : ~std::uint64_t{0};
      index->members[c][w] = below ^ taken;
      index->before[c][w] = seen[c];
      seen[c] += static_cast<std::int32_t>(hwy::PopCount(below ^ taken));
      taken = below;
    }
  }
  index->words = words;
  for (std::size_t c = 0; c < kClasses; ++c) {
    if (count % 64 != 0) {
      const std::uint64_t past_the_end = index->members[c][words - 1] >> (count % 64);
      seen[c] -= static_cast<std::int32_t>(hwy::PopCount(past_the_end));
    }
    std::fill_n(&index->before[c][words], ClassIndex::kSearchWindow + 1, seen[c]);
  }
}

void index_classes(const std::uint8_t* exponents, std::size_t count,
                   const ClassBoundaries& boundaries, Bytes cells, ClassIndex& index) {
  index_fixed<kMostClasses>(exponents, count, boundaries, cells, &index);
}

void positions_to_ranks(const ClassIndex& index, std::size_t cls, std::span<std::uint32_t> cells) {
  for (std::uint32_t& cell : cells) {
    const std::uint64_t earlier =
        index.members[cls][cell / 64] & ((std::uint64_t{1} << (cell % 64)) - 1);
    cell = static_cast<std::uint32_t>(index.before[cls][cell / 64]) +
           static_cast<std::uint32_t>(hwy::PopCount(earlier));
  }
}

HWY_INLINE std::size_t count_at_most(const std::int32_t* window, std::int32_t rank) {
  std::size_t above = 0;
#if SPARSESYNC_VECTORS
  const hn::ScalableTag<std::int32_t> d;
  for (std::size_t i = 0; i < ClassIndex::kSearchWindow; i += hn::Lanes(d)) {
    above += hn::CountTrue(d, hn::Gt(hn::LoadU(d, window + i), hn::Set(d, rank)));
  }
#else
  for (std::size_t i = 0; i < ClassIndex::kSearchWindow; ++i) above += window[i] > rank ? 1 : 0;
#endif
  return ClassIndex::kSearchWindow - above;
}

HWY_INLINE std::uint32_t nth_set_bit(std::uint64_t bits, std::int32_t n) {
#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX2
  bits = _pdep_u64(std::uint64_t{1} << n, bits);
#else
  for (; n > 0; --n) bits &= bits - 1;
#endif
  return lowest_bit(bits);
}

void ranks_to_positions(const ClassIndex& index, std::size_t cls, std::span<std::uint32_t> cells) {
  const std::int32_t* before = index.before[cls].data();
  std::size_t word = 0;
  for (std::uint32_t& cell : cells) {
    const auto rank = static_cast<std::int32_t>(cell);
    std::size_t passed = 0;
    do {
      passed = count_at_most(before + word + 1, rank);
      word += passed;
    } while (passed == ClassIndex::kSearchWindow);
    cell = static_cast<std::uint32_t>(word * 64) +
           nth_set_bit(index.members[cls][word], rank - before[word]);
  }
}

}  // namespace sparsesync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsesync::kernels {

HWY_EXPORT(index_classes);
HWY_EXPORT(positions_to_ranks);
HWY_EXPORT(ranks_to_positions);

void index_classes(const std::uint8_t* exponents, std::size_t count,
                   const ClassBoundaries& boundaries, Bytes cells, ClassIndex& index) {
  HWY_DYNAMIC_DISPATCH(index_classes)(exponents, count, boundaries, cells, index);
}

void positions_to_ranks(const ClassIndex& index, std::size_t cls, std::span<std::uint32_t> cells) {
  HWY_DYNAMIC_DISPATCH(positions_to_ranks)(index, cls, cells);
}

void ranks_to_positions(const ClassIndex& index, std::size_t cls, std::span<std::uint32_t> cells) {
  HWY_DYNAMIC_DISPATCH(ranks_to_positions)(index, cls, cells);
}

}  // namespace sparsesync::kernels
#endif
