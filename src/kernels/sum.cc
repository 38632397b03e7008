#include "kernels/sum.h"

#include <algorithm>

#include "base/raw.h"
#include "kernels/word_keys.h"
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
// The compiler's own vector. With Highway's, GCC keeps two copies of each running sum, and spills.
using Totals = std::uint32_t __attribute__((vector_size(sizeof(hn::Vec<Products>))));

template <typename Word>
HWY_INLINE hn::Vec<Words> load_words(const std::uint8_t* words) {
  if constexpr (sizeof(Word) == 2) {
    return load_vector(Words(), words);
  } else {
    return hn::PromoteTo(Words(), hn::LoadU(hn::Rebind<std::uint8_t, Words>(), words));
  }
}

HWY_INLINE Totals multiply_pairs(hn::Vec<Words> values, hn::Vec<Words> keys) {
  auto odd = hn::Zero(Products());
  const auto even =
      hn::ReorderWidenMulAccumulate(Products(), values, keys, hn::Zero(Products()), odd);
  return reinterpret_cast<Totals>(hn::Add(even, odd).raw);
}

// Adds up `count` words, a whole number of vectors, of each of kBlocks blocks. Loads limit the
// speed, and the blocks share those of the word keys.
template <typename Word, std::size_t kBlocks>
HWY_INLINE void add_vectors(const std::uint8_t* words, std::size_t count, std::uint64_t first_word,
                            Totals* totals, CachePrefetch& ahead) {
  Totals first[Sum::kLanes] = {};
  Totals second[Sum::kLanes] = {};
#pragma GCC unroll 2
  for (std::size_t i = 0; i < count; i += hn::Lanes(Words())) {
    keep_pace<kBlocks * hn::MaxLanes(Words()) * sizeof(Word)>(ahead, kBlocks * i * sizeof(Word));
    auto one = load_words<Word>(words + i * sizeof(Word));
    auto two = load_words<Word>(words + ((kBlocks - 1) * kBlockWords + i) * sizeof(Word));
    keep_in_register(one);
    if (kBlocks == 2) keep_in_register(two);
#pragma GCC unroll 4
    for (std::size_t lane = 0; lane < Sum::kLanes; ++lane) {
      auto keys = hn::LoadU(Words(), &kWordKeys.by_lane[lane][first_word % kBlockWords + i]);
      keep_in_register(keys);
      first[lane] += multiply_pairs(one, keys);
      if (kBlocks == 2) second[lane] += multiply_pairs(two, keys);
    }
  }
  const SumLanes first_keys = block_keys(first_word / kBlockWords);
  const SumLanes second_keys = block_keys(first_word / kBlockWords + 1);
#pragma GCC unroll 4
  for (std::size_t lane = 0; lane < Sum::kLanes; ++lane) {
    totals[lane] += first[lane] * first_keys[lane] + second[lane] * second_keys[lane];
  }
}
#endif

template <typename Word>
Sum sum_words(const std::uint8_t* words, std::size_t count, std::uint64_t first_word,
              [[maybe_unused]] CachePrefetch& ahead) {
  Sum sum;
#if SPARSESYNC_VECTORS
  CachePrefetch local = ahead;
  Totals totals[Sum::kLanes] = {};
#endif
  while (count > 0) {
    const std::size_t first_key = first_word % kBlockWords;
    std::size_t in_block = std::min(count, kBlockWords - first_key);
    std::size_t i = 0;
#if SPARSESYNC_VECTORS
    if (first_key == 0 && count >= 2 * kBlockWords) {
      add_vectors<Word, 2>(words, kBlockWords, first_word, totals, local);
      i = in_block = 2 * kBlockWords;
    } else {
      i = in_block - in_block % hn::Lanes(Words());
      add_vectors<Word, 1>(words, i, first_word, totals, local);
    }
#endif
    for (; i < in_block; ++i) {
      const SumLanes block = block_keys(first_word / kBlockWords);
      const SumLanes& keys = kWordKeys.by_word[first_key + i];
      for (std::size_t lane = 0; lane < Sum::kLanes; ++lane) {
        sum.lanes[lane] += word_at<Word>(words, i) * keys[lane] * block[lane];
      }
    }
    words += in_block * sizeof(Word);
    first_word += in_block;
    count -= in_block;
  }
#if SPARSESYNC_VECTORS
  ahead = local;
  for (std::size_t lane = 0; lane < Sum::kLanes; ++lane) {
    const hn::Vec<Products> total{
        reinterpret_cast<decltype(hn::Zero(Products()).raw)>(totals[lane])};
    sum.lanes[lane] += static_cast<std::uint32_t>(hn::GetLane(hn::SumOfLanes(Products(), total)));
  }
#endif
  return sum;
}

Sum sum_cells(std::size_t cell_bytes, const std::uint8_t* cells, std::size_t count,
              std::uint64_t first_cell, CachePrefetch& ahead) {
  if (cell_bytes == 1) return sum_words<std::uint8_t>(cells, count, first_cell, ahead);
  return sum_words<std::int16_t>(cells, count * (cell_bytes / 2), first_cell * (cell_bytes / 2),
                                 ahead);
}

constexpr std::size_t kWeighedAtOnce = 256;

HWY_INLINE const std::uint32_t* keys_at(const SumLanes* keys, std::uint32_t offset_bytes) {
  return reinterpret_cast<const std::uint32_t*>(reinterpret_cast<const char*>(keys) + offset_bytes);
}

template <typename Word, std::size_t kWordsPerCell>
Sum sum_changed_words(std::span<const std::uint32_t> positions, const std::uint8_t* from,
                      const std::uint8_t* to, std::uint64_t first_cell) {
  const std::uint64_t first_word = first_cell * kWordsPerCell;
  std::array<SumLanes, kTileCells * kWordsPerCell / kBlockWords + 1> blocks;
  std::uint32_t last = 0;
  for (const std::uint32_t position : positions) last = std::max(last, position);
  for (std::size_t b = 0; b <= (first_word % kBlockWords + last * kWordsPerCell) / kBlockWords;
       ++b) {
    blocks[b] = block_keys(first_word / kBlockWords + b);
  }
  Sum sum;
  const std::size_t words = positions.size() * kWordsPerCell;
  for (std::size_t first = 0; first < words; first += kWeighedAtOnce) {
    const std::size_t count = std::min(kWeighedAtOnce, words - first);
    std::array<std::uint32_t, kWeighedAtOnce> word_offsets;
    std::array<std::uint32_t, kWeighedAtOnce> block_offsets;
    std::array<std::uint32_t, kWeighedAtOnce> gains;
    // Apart from the weighing, so that the compiler vectorises it.
    for (std::size_t i = 0; i < count; ++i) {
      const auto word = static_cast<std::uint32_t>(
          first_word % kBlockWords + positions[(first + i) / kWordsPerCell] * kWordsPerCell +
          i % kWordsPerCell);
      word_offsets[i] = word % kBlockWords * sizeof(SumLanes);
      block_offsets[i] = word / kBlockWords * sizeof(SumLanes);
      gains[i] = word_at<Word>(to, first + i) - word_at<Word>(from, first + i);
    }
    const hn::CappedTag<std::uint32_t, Sum::kLanes> d;
    for (std::size_t lane = 0; lane < Sum::kLanes; lane += hn::Lanes(d)) {
      auto total = hn::LoadU(d, &sum.lanes[lane]);
#pragma GCC unroll 4
      for (std::size_t i = 0; i < count; ++i) {
        const auto key =
            hn::Mul(hn::LoadU(d, keys_at(kWordKeys.by_word.data(), word_offsets[i]) + lane),
                    hn::LoadU(d, keys_at(blocks.data(), block_offsets[i]) + lane));
        total = hn::Add(total, hn::Mul(key, hn::Set(d, gains[i])));
      }
      hn::StoreU(total, d, &sum.lanes[lane]);
    }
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
              std::uint64_t first_cell, CachePrefetch& ahead) {
  return HWY_DYNAMIC_DISPATCH(sum_cells)(cell_bytes, cells, count, first_cell, ahead);
}

Sum sum_changes(std::size_t cell_bytes, std::span<const std::uint32_t> positions,
                const std::uint8_t* from, const std::uint8_t* to, std::uint64_t first_cell) {
  return HWY_DYNAMIC_DISPATCH(sum_changes)(cell_bytes, positions, from, to, first_cell);
}

}  // namespace sparsesync::kernels
#endif
