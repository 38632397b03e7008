#include "kernels/quantize.h"

#include "base/raw.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/quantize.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsesync::kernels::HWY_NAMESPACE {

// Calls visit(first cell, count, block) for each run of cells that lies in one row and block.
template <typename Visit>
HWY_INLINE void for_each_run(const BlockGrid& grid, Visit visit) {
  std::size_t first = 0;
  for (std::uint32_t row = 0; row < grid.rows; ++row) {
    std::uint64_t block = grid.block_at(row, 0);
    for (std::uint32_t column = 0, count = grid.run_at(0); column < grid.columns;) {
      visit(first, count, block++);
      first += count;
      column += count;
      count = std::min(grid.block_columns, grid.columns - column);
    }
  }
}

void raise_all(const std::uint8_t* cells, const BlockGrid& grid, std::uint16_t* peaks) {
  for_each_run(grid, [&](std::size_t first, std::size_t count, std::uint64_t block) HWY_ATTR {
    auto peak = static_cast<std::int16_t>(peaks[block]);
    for (std::size_t i = first; i < first + count; ++i) {
      peak = std::max(peak, static_cast<std::int16_t>(load<std::uint16_t>(cells, i) & 0x7FFF));
    }
    peaks[block] = static_cast<std::uint16_t>(peak);
  });
}

#if SPARSESYNC_VECTORS
// to_e4m3() of each lane.
template <typename V>
HWY_INLINE V to_codes(V bits) {
  const hn::DFromV<V> d;
  const hn::RebindToFloat<decltype(d)> floats;
  const V given = hn::And(bits, hn::Set(d, 0x7FFFFFFF));
  const V magnitude = hn::Min(given, hn::Set(d, kLargestE4M3Bits));
  const auto aligner = hn::Set(floats, kSubnormalAligner);
  const V subnormal = hn::Sub(hn::BitCast(d, hn::Add(hn::BitCast(floats, magnitude), aligner)),
                              hn::BitCast(d, aligner));
  const V is_odd = hn::And(hn::ShiftRight<20>(magnitude), hn::Set(d, 1));
  const V normal =
      hn::ShiftRight<20>(hn::Add(hn::Add(magnitude, is_odd), hn::Set(d, 0x7FFFF - (120 << 23))));
  const V code =
      hn::IfThenElse(hn::Lt(magnitude, hn::Set(d, kSmallestNormalE4M3Bits)), subnormal, normal);
  const V sign = hn::And(hn::ShiftRight<24>(bits), hn::Set(d, 0x80));
  return hn::IfThenElse(hn::Gt(given, hn::Set(d, 0x7F800000)), hn::Set(d, 0x7F),
                        hn::Or(code, sign));
}
#endif

template <bool kDivides>
HWY_INLINE void quantize_run(const std::uint8_t* cells, std::size_t count, float operand,
                             std::uint8_t* codes) {
  std::size_t i = 0;
#if SPARSESYNC_VECTORS
  const hn::ScalableTag<std::int32_t> d;
  const hn::RebindToFloat<decltype(d)> floats;
  const hn::Rebind<std::uint16_t, decltype(d)> halves;
  const hn::Rebind<std::uint8_t, decltype(d)> bytes;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
    const auto values = hn::BitCast(
        floats, hn::ShiftLeft<16>(hn::PromoteTo(d, load_vector(halves, cells + 2 * i))));
    const auto scaled = kDivides ? hn::Div(values, hn::Set(floats, operand))
                                 : hn::Mul(values, hn::Set(floats, operand));
    hn::StoreU(hn::DemoteTo(bytes, to_codes(hn::BitCast(d, scaled))), bytes, codes + i);
  }
#endif
  for (; i < count; ++i) codes[i] = code_of(load<std::uint16_t>(cells, i), operand, kDivides);
}

void quantize_all(const std::uint8_t* cells, const BlockGrid& grid, const std::uint8_t* peaks,
                  Fp8Format format, std::uint8_t* codes) {
  for_each_run(grid, [&](std::size_t first, std::size_t count, std::uint64_t block) HWY_ATTR {
    const float operand = operand_of(load<std::uint16_t>(peaks, block), format);
    if (format.divides()) {
      quantize_run<true>(cells + 2 * first, count, operand, codes + first);
    } else {
      quantize_run<false>(cells + 2 * first, count, operand, codes + first);
    }
  });
}

}  // namespace sparsesync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsesync::kernels {
namespace {

HWY_EXPORT(raise_all);
HWY_EXPORT(quantize_all);

}  // namespace

void raise_peaks(const std::uint8_t* cells, const BlockGrid& grid, std::uint16_t* peaks) {
  HWY_DYNAMIC_DISPATCH(raise_all)(cells, grid, peaks);
}

void quantize_cells(const std::uint8_t* cells, const BlockGrid& grid, const std::uint8_t* peaks,
                    Fp8Format format, std::uint8_t* codes) {
  HWY_DYNAMIC_DISPATCH(quantize_all)(cells, grid, peaks, format, codes);
}

}  // namespace sparsesync::kernels
#endif
