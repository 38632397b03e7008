#include "kernels/scan.h"

#include <bit>

#include "base/raw.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/scan.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsesync::kernels::HWY_NAMESPACE {

#if SPARSESYNC_VECTORS
// The low byte of each of one byte vector's worth of cells, after a right shift.
template <typename Cell, typename Lane = std::uint8_t>
HWY_INLINE auto shifted_low_bits(const std::uint8_t* cells, int shift) {
  const hn::ScalableTag<Lane> d;
  if constexpr (sizeof(Lane) == sizeof(Cell)) {
    return hn::ShiftRightSame(load_vector(d, cells), shift);
  } else {
    using Wider = hwy::MakeWide<Lane>;
    const auto low = shifted_low_bits<Cell, Wider>(cells, shift);
    const auto high = shifted_low_bits<Cell, Wider>(cells + hn::Lanes(d) / 2 * sizeof(Cell), shift);
    return hn::ConcatEven(d, hn::BitCast(d, high), hn::BitCast(d, low));
  }
}

template <typename Cell>
HWY_INLINE void extract_64(CellFormat format, const std::uint8_t* cells, std::uint8_t* exponents) {
  const hn::ScalableTag<std::uint8_t> d;
  for (std::size_t i = 0; i < 64; i += hn::Lanes(d)) {
    const auto bytes = shifted_low_bits<Cell>(cells + i * sizeof(Cell), format.exponent_shift);
    hn::StoreU(hn::And(bytes, hn::Set(d, format.exponent_mask)), d, exponents + i);
  }
}

template <typename Cell>
HWY_INLINE std::uint64_t compare_64(const std::uint8_t* old_cells, const std::uint8_t* new_cells) {
  const hn::ScalableTag<Cell> d;
  std::uint64_t equal = 0;
  for (std::size_t i = 0; i < 64; i += hn::Lanes(d)) {
    const std::size_t at = i * sizeof(Cell);
    equal |= mask_bits(d, hn::Eq(load_vector(d, old_cells + at), load_vector(d, new_cells + at)))
             << i;
  }
  return ~equal;
}
#endif

template <typename Cell>
void extract(CellFormat format, const std::uint8_t* cells, std::size_t count,
             std::uint8_t* exponents) {
  std::size_t i = 0;
#if SPARSESYNC_VECTORS
  for (; i + 64 <= count; i += 64)
    extract_64<Cell>(format, cells + i * sizeof(Cell), exponents + i);
#endif
  for (; i < count; ++i) {
    exponents[i] = (load<Cell>(cells, i) >> format.exponent_shift) & format.exponent_mask;
  }
}

template <typename Cell>
void compare(CellFormat format, const std::uint8_t* old_cells, const std::uint8_t* new_cells,
             std::size_t count, std::uint64_t* changed, std::uint8_t* exponents) {
  std::size_t i = 0;
#if SPARSESYNC_VECTORS
  for (; i + 64 <= count; i += 64) {
    const std::size_t at = i * sizeof(Cell);
    prefetch_ahead(old_cells + at, 64 * sizeof(Cell));
    prefetch_ahead(new_cells + at, 64 * sizeof(Cell));
    const std::uint64_t differing = compare_64<Cell>(old_cells + at, new_cells + at);
    if (exponents != nullptr) extract_64<Cell>(format, old_cells + at, exponents + i);
    changed[i / 64] = differing;  // Last, or the old cells would have to be loaded again.
  }
#endif
  if (exponents != nullptr) {
    extract<Cell>(format, old_cells + i * sizeof(Cell), count - i, exponents + i);
  }
  for (; i < count; ++i) {
    if (i % 64 == 0) changed[i / 64] = 0;
    const bool differs = load<Cell>(old_cells, i) != load<Cell>(new_cells, i);
    changed[i / 64] |= std::uint64_t{differs} << (i % 64);
  }
}

// No lambdas here: they would not inherit the target's instruction set.
void compare_cells(const CellFormat& format, const std::uint8_t* old_cells,
                   const std::uint8_t* new_cells, std::size_t count, std::uint64_t* changed,
                   std::uint8_t* exponents) {
  auto* run = &compare<std::uint64_t>;
  if (format.bytes == 1) run = &compare<std::uint8_t>;
  if (format.bytes == 2) run = &compare<std::uint16_t>;
  if (format.bytes == 4) run = &compare<std::uint32_t>;
  run(format, old_cells, new_cells, count, changed, exponents);
}

void extract_exponents(const CellFormat& format, const std::uint8_t* cells, std::size_t count,
                       std::uint8_t* exponents) {
  auto* run = &extract<std::uint64_t>;
  if (format.bytes == 1) run = &extract<std::uint8_t>;
  if (format.bytes == 2) run = &extract<std::uint16_t>;
  if (format.bytes == 4) run = &extract<std::uint32_t>;
  run(format, cells, count, exponents);
}

std::size_t list_set_bits(const std::uint64_t* words, std::size_t word_count, std::uint32_t first,
                          std::uint32_t* positions) {
  std::uint32_t* out = positions;
  for (std::size_t w = 0; w < word_count; ++w, first += 64) {
    std::uint64_t bits = words[w];
    std::uint32_t* const end = out + hwy::PopCount(bits);
    // Most words have 0 to 2 bits set, and a branch on which would be mispredicted.
    for (std::size_t i = 0; i < kListSlack; ++i, bits &= bits - 1) {
      out[i] = first + lowest_bit(bits | std::uint64_t{1} << 63);
    }
    for (out += kListSlack; bits != 0; bits &= bits - 1) {
      *out++ = first + lowest_bit(bits);
    }
    out = end;
  }
  return static_cast<std::size_t>(out - positions);
}

}  // namespace sparsesync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsesync::kernels {

HWY_EXPORT(compare_cells);
HWY_EXPORT(extract_exponents);
HWY_EXPORT(list_set_bits);

void compare_cells(const CellFormat& format, const std::uint8_t* old_cells,
                   const std::uint8_t* new_cells, std::size_t count, std::uint64_t* changed,
                   std::uint8_t* exponents) {
  HWY_DYNAMIC_DISPATCH(compare_cells)(format, old_cells, new_cells, count, changed, exponents);
}

void extract_exponents(const CellFormat& format, const std::uint8_t* cells, std::size_t count,
                       std::uint8_t* exponents) {
  HWY_DYNAMIC_DISPATCH(extract_exponents)(format, cells, count, exponents);
}

std::size_t list_set_bits(const std::uint64_t* words, std::size_t word_count, std::uint32_t first,
                          std::uint32_t* positions) {
  return HWY_DYNAMIC_DISPATCH(list_set_bits)(words, word_count, first, positions);
}

}  // namespace sparsesync::kernels
#endif
