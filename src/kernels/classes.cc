#include "kernels/classes.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "base/raw.h"
#include "kernels/sheets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/classes.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsesync::kernels::HWY_NAMESPACE {

constexpr std::size_t kGroupWords = ClassIndex::kGroupWords;

// Tallied at a time, within L1.
constexpr std::size_t kSegmentWords = kGroupWords * kGroupWords;

// The classes of the exponents from `lowest` on.
struct ClassTable {
  HWY_INLINE explicit ClassTable(const ClassBoundaries& boundaries)
      : lowest(static_cast<std::uint8_t>(boundaries.at[0] - 1)) {
    for (std::size_t i = 0; i + 1 < boundaries.classes; ++i) {
      for (int at = boundaries.at[i] - lowest; at <= kBoundarySpan; ++at) ++classes[at];
    }
  }

  alignas(16) std::array<std::uint8_t, kBoundarySpan + 1> classes{};
  std::uint8_t lowest;
};

// For each word, eight 16-bit fields. Field k counts the cells whose class has at least the bits of
// k, which takes fewer operations than counting each class.
template <std::size_t kCount>
struct Tallies {
  alignas(64) std::array<std::uint64_t, kCount> low;
  std::array<std::uint64_t, kCount> high;
};

// Where a segment's words go.
struct Sliced {
  ClassIndex::Planes* planes;
  Tallies<kSegmentWords>& tallies;
};

// Cell by cell, for the vector targets' last cells, and for all of the scalar one's.
template <typename Cell>
void slice_cells(const CellFormat& format, const ClassTable& table, const std::uint8_t* cells,
                 std::size_t first, std::size_t end, Sliced out) {
  for (std::size_t place = first; place < end; ++place) {
    const std::size_t word = place / 64;
    if (place % 64 == 0) {
      out.planes[word] = {};
      out.tallies.low[word] = out.tallies.high[word] = 0;
    }
    const auto cell = load<Cell>(cells, position_of(place, end));
    const auto exponent = static_cast<int>(cell >> format.exponent_shift & format.exponent_mask);
    const std::uint64_t cls = table.classes[std::clamp(exponent - table.lowest, 0, kBoundarySpan)];
    for (unsigned bit = 0; bit < kClassBits; ++bit)
      out.planes[word][bit] |= (cls >> bit & 1) << place % 64;
    const std::uint64_t fields = (1 | (cls & 1) << 16) * (1 | (cls & 2) << 31);
    out.tallies.low[word] += fields;
    out.tallies.high[word] += fields * (cls >> 2);
  }
}

#if SPARSESYNC_VECTORS
using Columns = hn::ScalableTag<std::uint16_t>;
using ColumnBytes = hn::ScalableTag<std::uint8_t>;
using Words = hn::ScalableTag<std::uint64_t>;

// The top 16 bits of each cell, or all of a narrower one.
template <typename Cell>
HWY_INLINE hn::Vec<Columns> load_tops(const std::uint8_t* cells) {
  const Columns d;
  if constexpr (sizeof(Cell) == 1) {
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<std::uint8_t, Columns>(), cells));
  } else if constexpr (sizeof(Cell) == 2) {
    return load_vector(d, cells);
  } else {
    return hn::ConcatOdd(d, load_vector(d, cells + 2 * hn::Lanes(d)), load_vector(d, cells));
  }
}

// Exchanges the upper kBits of each field of 2 * kBits in `one` with the lower ones in `two`.
template <int kBits>
HWY_INLINE void exchange(hn::Vec<Columns>& one, hn::Vec<Columns>& two) {
  const auto lower = hn::Set(Columns(), 0xFFFF / ((1 << kBits) + 1));
  const auto differing = hn::And(hn::Xor(hn::ShiftRight<kBits>(one), two), lower);
  two = hn::Xor(two, differing);
  one = hn::Xor(one, hn::ShiftLeft<kBits>(differing));
}

// Bits that are split for counting by table. Highway's own count would split each product again.
struct Nibbles {
  hn::Vec<ColumnBytes> low;
  hn::Vec<ColumnBytes> high;

  static HWY_INLINE Nibbles of(hn::Vec<Columns> bits) {
    const auto bytes = hn::BitCast(ColumnBytes(), bits);
    return {hn::And(bytes, hn::Set(ColumnBytes(), 0x0F)), hn::ShiftRight<4>(bytes)};
  }
  [[nodiscard]] HWY_INLINE Nibbles and_with(Nibbles other) const {
    return {hn::And(low, other.low), hn::And(high, other.high)};
  }
  [[nodiscard]] HWY_INLINE hn::Vec<Words> count() const {
    alignas(16) static constexpr std::uint8_t kCounts[16] = {0, 1, 1, 2, 1, 2, 2, 3,
                                                             1, 2, 2, 3, 2, 3, 3, 4};
    const auto counts = hn::LoadDup128(ColumnBytes(), kCounts);
    return hn::SumsOf8(
        hn::Add(hn::TableLookupBytes(counts, low), hn::TableLookupBytes(counts, high)));
  }
};

// The exponent is the 16-bit top's bits from kShift on, under kMask.
template <typename Cell, int kShift, std::uint8_t kMask>
class Slicer {
 public:
  HWY_INLINE explicit Slicer(const ClassTable& table)
      : lowest_(hn::Set(ColumnBytes(), table.lowest)),
        classes_(hn::LoadDup128(ColumnBytes(), table.classes.data())),
        high_classes_(hn::ShiftLeft<4>(classes_)) {}

  // A vector's worth of a sheet's columns, which are the words from `word` on.
  HWY_INLINE void slice(const std::uint8_t* cells, std::size_t word, Sliced out) const {
    auto one = four_rows(cells, 0);
    auto two = four_rows(cells, 1);
    auto four = four_rows(cells, 2);
    auto spare = four_rows(cells, 3);
    exchange<2>(one, four);
    exchange<2>(two, spare);
    exchange<1>(one, two);
    four = hn::Or(hn::And(four, hn::Set(Columns(), 0x5555)), hn::Add(spare, spare));
    const Words d;
    hn::StoreInterleaved3(hn::BitCast(d, one), hn::BitCast(d, two), hn::BitCast(d, four), d,
                          reinterpret_cast<std::uint64_t*>(out.planes + word));
    tally(Nibbles::of(one), Nibbles::of(two), Nibbles::of(four), word, out);
  }

 private:
  static constexpr std::size_t kRowBytes = kSheetColumns * sizeof(Cell);

  // Entries of the table, for a row in the low bytes and for the eighth after it in the high ones.
  [[nodiscard]] HWY_INLINE hn::Vec<ColumnBytes> two_rows(const std::uint8_t* row) const {
    const ColumnBytes d;
    const auto low = hn::ShiftRight<kShift>(load_tops<Cell>(row));
    auto high = load_tops<Cell>(row + 8 * kRowBytes);
    if constexpr (kShift == 7) {
      high = hn::Add(high, high);
    } else {
      high = hn::ShiftLeft<8>(hn::ShiftRight<kShift>(high));
    }
    auto exponents = hn::OddEven(hn::BitCast(d, high), hn::BitCast(d, low));
    if constexpr (kMask != 0xFF) exponents = hn::And(exponents, hn::Set(d, kMask));
    return hn::Min(hn::SaturatedSub(exponents, lowest_), hn::Set(d, kBoundarySpan));
  }

  // The classes of every fourth row, four bits each.
  [[nodiscard]] HWY_INLINE hn::Vec<Columns> four_rows(const std::uint8_t* cells,
                                                      std::size_t row) const {
    const auto low = hn::TableLookupBytes(classes_, two_rows(cells + row * kRowBytes));
    const auto high = hn::TableLookupBytes(high_classes_, two_rows(cells + (row + 4) * kRowBytes));
    return hn::BitCast(Columns(), hn::Or(low, high));
  }

  static HWY_INLINE hn::Vec<Words> fields(hn::Vec<Words> first, Nibbles one, Nibbles two) {
    const auto low = hn::Or(first, hn::ShiftLeft<16>(one.count()));
    return hn::Or(hn::Or(low, hn::ShiftLeft<32>(two.count())),
                  hn::ShiftLeft<48>(one.and_with(two).count()));
  }

  static HWY_INLINE void tally(Nibbles one, Nibbles two, Nibbles four, std::size_t word,
                               Sliced out) {
    const Words d;
    hn::Store(fields(hn::Set(d, 64), one, two), d, &out.tallies.low[word]);
    hn::Store(fields(four.count(), one.and_with(four), two.and_with(four)), d,
              &out.tallies.high[word]);
  }

  hn::Vec<ColumnBytes> lowest_;
  hn::Vec<ColumnBytes> classes_;
  hn::Vec<ColumnBytes> high_classes_;
};
#endif

// Returns how many cells it took.
template <typename Cell, int kShift, std::uint8_t kMask>
std::size_t slice_sheets([[maybe_unused]] const ClassTable& table, [[maybe_unused]] Bytes cells,
                         [[maybe_unused]] CachePrefetch& ahead, [[maybe_unused]] Sliced out) {
#if SPARSESYNC_VECTORS
  constexpr std::size_t kColumns = hn::MaxLanes(Columns());
  const Slicer<Cell, kShift, kMask> slicer(table);
  const std::size_t sheets = cells.size() / sizeof(Cell) / kSheetCells;
  CachePrefetch local = ahead;
  for (std::size_t sheet = 0; sheet < sheets; ++sheet) {
    for (std::size_t column = 0; column < kSheetColumns; column += kColumns) {
      keep_pace<kSheetRows * kColumns * sizeof(Cell)>(local, 0);
      slicer.slice(&cells[(sheet * kSheetCells + column) * sizeof(Cell)],
                   (sheet * kSheetCells + column * kSheetRows) / 64, out);
    }
  }
  ahead = local;
  return sheets * kSheetCells;
#else
  return 0;
#endif
}

// From the tallies of one group's worth of words to each class's counts, by inclusion and
// exclusion.
HWY_INLINE void separate_classes(const std::uint64_t* low, const std::uint64_t* high,
                                 std::int16_t* out, std::size_t class_stride) {
  const hn::CappedTag<std::int16_t, kGroupWords> d;
  for (std::size_t word = 0; word < kGroupWords; word += hn::Lanes(d)) {
    hn::Vec<decltype(d)> counts[kMostClasses];
    hn::LoadInterleaved4(d, reinterpret_cast<const std::int16_t*>(low + word), counts[0], counts[1],
                         counts[2], counts[3]);
    hn::LoadInterleaved4(d, reinterpret_cast<const std::int16_t*>(high + word), counts[4],
                         counts[5], counts[6], counts[7]);
#pragma GCC unroll 3
    for (std::size_t bit = 1; bit < kMostClasses; bit *= 2) {
#pragma GCC unroll 8
      for (std::size_t cls = 0; cls < kMostClasses; ++cls) {
        if ((cls & bit) == 0) counts[cls] = hn::Sub(counts[cls], counts[cls | bit]);
      }
    }
#pragma GCC unroll 8
    for (std::size_t cls = 0; cls < kMostClasses; ++cls) {
      hn::StoreU(counts[cls], d, out + cls * class_stride + word);
    }
  }
}

// Leaves the sum of the earlier ones in each of a group's entries, and returns the sum of all.
HWY_INLINE std::uint64_t add_up_group(std::uint64_t* tallies) {
  std::uint64_t total = 0;
#pragma GCC unroll 16
  for (std::size_t word = 0; word < kGroupWords; ++word) {
    total += std::exchange(tallies[word], total);
    asm("" : "+r"(total));  // Or GCC makes a slower vector loop of this.
  }
  return total;
}

void count_segment(Tallies<kSegmentWords>& tallies, std::size_t first_word, std::size_t words,
                   ClassIndex& index) {
  const std::size_t groups = divide_up(words, kGroupWords);
  std::fill(tallies.low.data() + words, tallies.low.data() + groups * kGroupWords, 0);
  std::fill(tallies.high.data() + words, tallies.high.data() + groups * kGroupWords, 0);
  Tallies<kGroupWords> totals{};
  for (std::size_t group = 0; group < groups; ++group) {
    totals.low[group] = add_up_group(&tallies.low[group * kGroupWords]);
    totals.high[group] = add_up_group(&tallies.high[group * kGroupWords]);
  }
  for (std::size_t word = 0; word < words; word += kGroupWords) {
    separate_classes(&tallies.low[word], &tallies.high[word],
                     &index.counts[0].word[first_word + word],
                     sizeof(ClassIndex::Counts) / sizeof(std::int16_t));
  }
  std::array<std::int16_t, kMostClasses * kGroupWords> sizes;
  separate_classes(totals.low.data(), totals.high.data(), sizes.data(), kGroupWords);
  for (std::size_t cls = 0; cls < kMostClasses; ++cls) {
    std::int32_t* before = &index.counts[cls].group[first_word / kGroupWords];
    std::int32_t total = first_word == 0 ? before[0] = 0 : before[0];
    for (std::size_t group = 0; group < kGroupWords; ++group) {
      before[group + 1] = total += sizes[cls * kGroupWords + group];
    }
    index.counts[cls].size = static_cast<std::uint32_t>(total);
  }
}

template <typename Cell, int kShift, std::uint8_t kMask>
void index_cells(const CellFormat& format, Bytes cells, const ClassTable& table,
                 CachePrefetch& ahead, ClassIndex& index) {
  Tallies<kSegmentWords> tallies;
  for (std::size_t word = 0; !cells.empty(); word += kSegmentWords) {
    const std::size_t count = std::min(cells.size() / sizeof(Cell), 64 * kSegmentWords);
    const Sliced out{&index.planes[word], tallies};
    const std::size_t done =
        slice_sheets<Cell, kShift, kMask>(table, cells.first(count * sizeof(Cell)), ahead, out);
    slice_cells<Cell>(format, table, cells.data(), done, count, out);
    count_segment(tallies, word, divide_up<std::size_t>(count, 64), index);
    cells = cells.subspan(count * sizeof(Cell));
  }
}

void index_classes(const CellFormat& format, Bytes cells, const ClassBoundaries& boundaries,
                   CachePrefetch& ahead, ClassIndex& index) {
  const ClassTable table(boundaries);
  switch (format.exponent_shift) {
    case 2:
      return index_cells<std::uint8_t, 2, 0x1F>(format, cells, table, ahead, index);
    case 3:
      return index_cells<std::uint8_t, 3, 0x0F>(format, cells, table, ahead, index);
    case 7:
      return index_cells<std::uint16_t, 7, 0xFF>(format, cells, table, ahead, index);
    case 10:
      return index_cells<std::uint16_t, 10, 0x1F>(format, cells, table, ahead, index);
    case 23:
      return index_cells<std::uint32_t, 7, 0xFF>(format, cells, table, ahead, index);
    default:
      throw std::logic_error("a dtype has exponents that no kernel reads");
  }
}

}  // namespace sparsesync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsesync::kernels {

HWY_EXPORT(index_classes);

void index_classes(const CellFormat& format, Bytes cells, const ClassBoundaries& boundaries,
                   CachePrefetch& ahead, ClassIndex& index) {
  HWY_DYNAMIC_DISPATCH(index_classes)(format, cells, boundaries, ahead, index);
}

}  // namespace sparsesync::kernels
#endif
