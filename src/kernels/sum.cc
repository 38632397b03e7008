#include "kernels/sum.h"

#include <algorithm>

#include "base/raw.h"
#include "kernels/sum_keys.h"
#include "tensor/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/sum.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsesync::kernels::HWY_NAMESPACE {

// `Word` is how a word is stored: as a signed 16-bit integer, or as one unsigned byte.
template <typename Word>
HWY_INLINE std::uint32_t word_at(const std::uint8_t* words, std::size_t index) {
  return static_cast<std::uint32_t>(load<Word>(words, index));
}

#if SPARSESYNC_VECTORS
using Words = hn::ScalableTag<std::int16_t>;
using Products = hn::ScalableTag<std::int32_t>;
using Totals = hn::ScalableTag<std::uint32_t>;

template <typename Word>
HWY_INLINE hn::Vec<Words> load_words(const std::uint8_t* words) {
  if constexpr (sizeof(Word) == 2) {
    return load_vector(Words(), words);
  } else {
    return hn::PromoteTo(Words(), hn::LoadU(hn::Rebind<std::uint8_t, Words>(), words));
  }
}

// Adds up `count` words of one block, a whole number of vectors, weighted by both keys.
template <typename Word>
HWY_INLINE void add_vectors(const std::uint8_t* words, std::size_t count, std::size_t first_key,
                            const LaneKeys& block, hn::Vec<Totals>* totals) {
  hn::Vec<Products> even[Sum::kLanes];
  hn::Vec<Products> odd[Sum::kLanes];
  for (std::size_t lane = 0; lane < Sum::kLanes; ++lane)
    even[lane] = odd[lane] = hn::Zero(Products());
  for (std::size_t i = 0; i < count; i += hn::Lanes(Words())) {
    prefetch_ahead(words + i * sizeof(Word), 1);
    const auto values = load_words<Word>(words + i * sizeof(Word));
#pragma GCC unroll 4
    for (std::size_t lane = 0; lane < Sum::kLanes; ++lane) {
      const auto keys = hn::LoadU(Words(), &kWordKeys.by_lane[lane][first_key + i]);
      even[lane] = hn::ReorderWidenMulAccumulate(Products(), values, keys, even[lane], odd[lane]);
    }
  }
#pragma GCC unroll 4
  for (std::size_t lane = 0; lane < Sum::kLanes; ++lane) {
    const auto inner = hn::BitCast(Totals(), hn::Add(even[lane], odd[lane]));
    totals[lane] = hn::Add(totals[lane], hn::Mul(inner, hn::Set(Totals(), block[lane])));
  }
}
#endif

template <typename Word>
Sum sum_words(const std::uint8_t* words, std::size_t count, std::uint64_t first_word) {
  Sum sum;
#if SPARSESYNC_VECTORS
  hn::Vec<Totals> totals[Sum::kLanes];
  for (auto& total : totals) total = hn::Zero(Totals());
#endif
  while (count > 0) {
    const std::size_t first_key = first_word % kBlockWords;
    const std::size_t in_block = std::min(count, kBlockWords - first_key);
    const LaneKeys block = block_keys(first_word / kBlockWords);
    std::size_t i = 0;
#if SPARSESYNC_VECTORS
    i = in_block - in_block % hn::Lanes(Words());
    add_vectors<Word>(words, i, first_key, block, totals);
#endif
    for (; i < in_block; ++i) {
      const LaneKeys& keys = kWordKeys.by_word[first_key + i];
      for (std::size_t lane = 0; lane < Sum::kLanes; ++lane) {
        sum.lanes[lane] += word_at<Word>(words, i) * keys[lane] * block[lane];
      }
    }
    words += in_block * sizeof(Word);
    first_word += in_block;
    count -= in_block;
  }
#if SPARSESYNC_VECTORS
  for (std::size_t lane = 0; lane < Sum::kLanes; ++lane) {
    sum.lanes[lane] += hn::GetLane(hn::SumOfLanes(Totals(), totals[lane]));
  }
#endif
  return sum;
}

Sum sum_cells(std::size_t cell_bytes, const std::uint8_t* cells, std::size_t count,
              std::uint64_t first_cell) {
  if (cell_bytes == 1) return sum_words<std::uint8_t>(cells, count, first_cell);
  return sum_words<std::int16_t>(cells, count * (cell_bytes / 2), first_cell * (cell_bytes / 2));
}

template <typename Word, std::size_t kWordsPerCell>
Sum sum_changed_words(std::span<const std::uint32_t> positions, const std::uint8_t* from,
                      const std::uint8_t* to, std::uint64_t first_cell) {
  const std::uint64_t first_word = first_cell * kWordsPerCell;
  std::array<LaneKeys, kTileCells * kWordsPerCell / kBlockWords + 1> blocks;
  std::uint32_t last = 0;
  for (const std::uint32_t position : positions) last = std::max(last, position);
  for (std::size_t b = 0; b <= (first_word % kBlockWords + last * kWordsPerCell) / kBlockWords;
       ++b) {
    blocks[b] = block_keys(first_word / kBlockWords + b);
  }
  const hn::CappedTag<std::uint32_t, Sum::kLanes> d;
  Sum sum;
  for (std::size_t lane = 0; lane < Sum::kLanes; lane += hn::Lanes(d)) {
    auto total = hn::Zero(d);
    for (std::size_t i = 0; i < positions.size() * kWordsPerCell; ++i) {
      const std::size_t word = first_word % kBlockWords +
                               positions[i / kWordsPerCell] * kWordsPerCell + i % kWordsPerCell;
      const auto key = hn::Mul(hn::LoadU(d, &kWordKeys.by_word[word % kBlockWords][lane]),
                               hn::LoadU(d, &blocks[word / kBlockWords][lane]));
      total =
          hn::Add(total, hn::Mul(key, hn::Set(d, word_at<Word>(to, i) - word_at<Word>(from, i))));
    }
    hn::StoreU(total, d, &sum.lanes[lane]);
  }
  return sum;
}

Sum sum_changes(std::size_t cell_bytes, std::span<const std::uint32_t> positions,
                const std::uint8_t* from, const std::uint8_t* to, std::uint64_t first_cell) {
  auto* run = &sum_changed_words<std::int16_t, 4>;
  if (cell_bytes == 1) run = &sum_changed_words<std::uint8_t, 1>;
  if (cell_bytes == 2) run = &sum_changed_words<std::int16_t, 1>;
  if (cell_bytes == 4) run = &sum_changed_words<std::int16_t, 2>;
  return run(positions, from, to, first_cell);
}

}  // namespace sparsesync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsesync::kernels {

HWY_EXPORT(sum_cells);
HWY_EXPORT(sum_changes);

Sum sum_cells(std::size_t cell_bytes, const std::uint8_t* cells, std::size_t count,
              std::uint64_t first_cell) {
  return HWY_DYNAMIC_DISPATCH(sum_cells)(cell_bytes, cells, count, first_cell);
}

Sum sum_changes(std::size_t cell_bytes, std::span<const std::uint32_t> positions,
                const std::uint8_t* from, const std::uint8_t* to, std::uint64_t first_cell) {
  return HWY_DYNAMIC_DISPATCH(sum_changes)(cell_bytes, positions, from, to, first_cell);
}

}  // namespace sparsesync::kernels
#endif
