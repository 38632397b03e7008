#include "kernels/scan.h"

#include <array>

#include "base/raw.h"
#include "kernels/sheets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/scan.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsesync::kernels::HWY_NAMESPACE {

#if SPARSESYNC_VECTORS
using Columns = hn::ScalableTag<std::uint16_t>;

// A lane for each cell, which is zero if the sides are equal there.
template <std::size_t kCellBytes>
HWY_INLINE hn::Vec<Columns> differences(const std::uint8_t* one, const std::uint8_t* two) {
  const Columns d;
  if constexpr (kCellBytes == 1) {
    const hn::Rebind<std::uint8_t, Columns> bytes;
    return hn::PromoteTo(d, hn::Xor(hn::LoadU(bytes, one), hn::LoadU(bytes, two)));
  } else if constexpr (kCellBytes == 2) {
    return hn::Xor(load_vector(d, one), load_vector(d, two));
  } else {
    const std::size_t half = hn::Lanes(d) * kCellBytes / 2;
    const auto low = differences<kCellBytes / 2>(one, two);
    const auto high = differences<kCellBytes / 2>(one + half, two + half);
    return hn::Or(hn::ConcatEven(d, high, low), hn::ConcatOdd(d, high, low));
  }
}

template <typename Cell>
HWY_INLINE hn::Vec<Columns> equal_cells(const std::uint8_t* one, const std::uint8_t* two) {
  const Columns d;
  if constexpr (sizeof(Cell) == 2) {
    return hn::VecFromMask(d, hn::Eq(load_vector(d, one), load_vector(d, two)));
  } else {
    return hn::VecFromMask(d, hn::Eq(differences<sizeof(Cell)>(one, two), hn::Zero(d)));
  }
}

template <typename Cell>
HWY_INLINE void compare_sheet(const std::uint8_t* old_cells, const std::uint8_t* new_cells,
                              std::uint64_t* changed, CachePrefetch& ahead) {
  const Columns d;
  for (std::size_t column = 0; column < kSheetColumns; column += hn::Lanes(d)) {
    keep_pace<kSheetRows * hn::MaxLanes(d) * sizeof(Cell)>(ahead, 0);
    auto equal = hn::Zero(d);
#pragma GCC unroll 16
    for (std::size_t row = kSheetRows; row-- > 0;) {
      const std::size_t at = (row * kSheetColumns + column) * sizeof(Cell);
      equal = hn::Sub(hn::Add(equal, equal), equal_cells<Cell>(old_cells + at, new_cells + at));
    }
    const hn::Repartition<std::uint64_t, Columns> words;
    hn::StoreU(hn::BitCast(words, hn::Not(equal)), words, changed + column * kSheetRows / 64);
  }
}
#endif

// One bit for each place, in whole words.
template <typename Cell>
HWY_INLINE void compare(const std::uint8_t* old_cells, const std::uint8_t* new_cells,
                        std::size_t count, std::uint64_t* changed,
                        [[maybe_unused]] CachePrefetch& ahead) {
  std::size_t place = 0;
#if SPARSESYNC_VECTORS
  for (; place + kSheetCells <= count; place += kSheetCells) {
    const std::size_t at = place * sizeof(Cell);
    compare_sheet<Cell>(old_cells + at, new_cells + at, changed + place / 64, ahead);
  }
#endif
  for (; place < count; ++place) {
    if (place % 64 == 0) changed[place / 64] = 0;
    const std::size_t at = position_of(place, count);
    const bool differs = load<Cell>(old_cells, at) != load<Cell>(new_cells, at);
    changed[place / 64] |= std::uint64_t{differs} << (place % 64);
  }
}

template <typename Cell>
HWY_INLINE std::size_t list_set_bits(const std::uint64_t* words, std::size_t word_count,
                                     std::uint32_t first, std::uint32_t* positions,
                                     CachePrefetch& ahead) {
  std::uint32_t* out = positions;
#pragma GCC unroll 2
  for (std::size_t w = 0; w < word_count; ++w, first += 64) {
    keep_pace<64 * sizeof(Cell)>(ahead, 64 * sizeof(Cell) * w);
    std::uint64_t bits = words[w];
    const std::size_t count = hwy::PopCount(bits);
    // Most words have 0 to 2 bits set, and a branch on which would be mispredicted.
    for (std::size_t i = 0; i < kListSlack; ++i, bits &= bits - 1) {
      out[i] = first + lowest_bit_or_any(bits);
    }
    for (std::size_t i = kListSlack; bits != 0; bits &= bits - 1) {
      out[i++] = first + lowest_bit(bits);
    }
    out += count;
  }
  return static_cast<std::size_t>(out - positions);
}

template <typename Cell>
std::size_t find_cells(const std::uint8_t* old_cells, const std::uint8_t* new_cells,
                       std::size_t count, std::uint32_t first, ChangeLists out,
                       CachePrefetch& ahead) {
  CachePrefetch local = ahead;
  std::array<std::uint64_t, kStripCells / 64> changed;
  compare<Cell>(old_cells, new_cells, count, changed.data(), local);
  if (out.positions == nullptr) {
    std::size_t found = 0;
    for (std::size_t word = 0; 64 * word < count; ++word) {
      keep_pace<64 * sizeof(Cell)>(local, 64 * sizeof(Cell) * word);
      found += hwy::PopCount(changed[word]);
    }
    ahead = local;
    return found;
  }
  const std::size_t found = list_set_bits<Cell>(changed.data(), divide_up<std::size_t>(count, 64),
                                                first, out.positions, local);
  ahead = local;
  for (std::size_t i = 0; i < found; ++i)
    out.positions[i] = position_of(out.positions[i], first + count);
  for (std::size_t i = 0; i < found; ++i) {
    const std::size_t at = out.positions[i] - first;
    store(out.old_bits, i, load<Cell>(old_cells, at));
    store(out.new_bits, i, load<Cell>(new_cells, at));
  }
  return found;
}

// No lambdas here: they would not inherit the target's instruction set.
std::size_t find_changes(std::size_t cell_bytes, const std::uint8_t* old_cells,
                         const std::uint8_t* new_cells, std::size_t count, std::uint32_t first,
                         ChangeLists out, CachePrefetch& ahead) {
  auto* run = &find_cells<std::uint64_t>;
  if (cell_bytes == 1) run = &find_cells<std::uint8_t>;
  if (cell_bytes == 2) run = &find_cells<std::uint16_t>;
  if (cell_bytes == 4) run = &find_cells<std::uint32_t>;
  return run(old_cells, new_cells, count, first, out, ahead);
}

}  // namespace sparsesync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsesync::kernels {

HWY_EXPORT(find_changes);

std::size_t find_changes(std::size_t cell_bytes, const std::uint8_t* old_cells,
                         const std::uint8_t* new_cells, std::size_t count, std::uint32_t first,
                         ChangeLists out, CachePrefetch& ahead) {
  return HWY_DYNAMIC_DISPATCH(find_changes)(cell_bytes, old_cells, new_cells, count, first, out,
                                            ahead);
}

}  // namespace sparsesync::kernels
#endif
