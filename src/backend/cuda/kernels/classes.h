#pragma once

#include <bit>

#include "backend/cuda/kernels/cells.h"
#include "backend/cuda/kernels/prefix.h"
#include "codec/steps.h"
#include "kernels/sheets.h"

namespace sparsesync::cuda {

using kernels::kClassBits;
using kernels::kMostClasses;

inline std::uint32_t class_of(const ClassBoundaries& boundaries, std::uint32_t exponent) {
  std::uint32_t cls = 0;
  SPARSESYNC_NO_UNROLL
  for (std::size_t i = 0; i + 1 < boundaries.classes; ++i) {
    cls += boundaries.at[i] <= exponent ? 1 : 0;
  }
  return cls;
}

// Which of a chunk's places belong to each class, in shared memory. A word is 64 places.
class ClassIndex {
 public:
  // Every thread calls it. It ends with a barrier.
  template <typename Cell>
  void build(const View& cells, const Steps<Cell> coding, const ClassBoundaries& boundaries) {
    const std::uint64_t mine = class_of(boundaries, threadIdx.x);
    spread_[threadIdx.x] = (mine & 1) | (mine & 2) << 15 | (mine & 4) << 30;
    if (threadIdx.x == 0) cells_ = cells.cells;
    __syncthreads();
    const GroupReader<Cell, false> reader(cells);
    const std::uint32_t whole = cells.cells / kernels::kSheetCells * kernels::kSheetCells;
    for (std::uint32_t strip = threadIdx.x; strip * kStripCells < whole; strip += kBlockThreads) {
      add_strip(reader, coding, strip);
    }
    const std::uint32_t rest = whole + threadIdx.x * 64;
    if (rest < cells.cells) add_rest(reader, coding, rest);
    __syncthreads();
    SPARSESYNC_NO_UNROLL
    for (std::uint32_t cls = 0; cls < kMostClasses; ++cls) {
      std::uint32_t count = 0;
      for (std::uint32_t i = 0; i < kSheetWords; ++i) {
        // Neighbouring threads start at different words, which lie in different banks.
        count += std::popcount(
            members(cls, threadIdx.x * kSheetWords + (i + threadIdx.x / 2) % kSheetWords));
      }
      sheets.counts[cls][threadIdx.x] = count;
    }
    sheets.accumulate();
  }

  [[nodiscard]] std::uint32_t rank_of(std::uint32_t cls, std::uint32_t place) const {
    const std::uint32_t sheet = place / kernels::kSheetCells;
    std::uint32_t rank = sheets.counts[cls][sheet];
    for (std::uint32_t word = sheet * kSheetWords; word < place / 64; ++word) {
      rank += std::popcount(members(cls, word));
    }
    return rank + std::popcount(low_bits(members(cls, place / 64), place % 64));
  }

  // `rank` is below the size of the class.
  [[nodiscard]] std::uint32_t place_of(std::uint32_t cls, std::uint32_t rank) const {
    std::uint32_t sheet = 0;
    for (std::uint32_t step = kBlockThreads / 2; step > 0; step /= 2) {
      if (sheets.counts[cls][sheet + step] <= rank) sheet += step;
    }
    rank -= sheets.counts[cls][sheet];
    std::uint32_t word = sheet * kSheetWords;
    std::uint64_t bits = members(cls, word);
    while (rank >= static_cast<std::uint32_t>(std::popcount(bits))) {
      rank -= std::popcount(bits);
      bits = members(cls, ++word);
    }
    std::uint32_t place = word * 64;
    for (std::uint32_t half = 32; half > 0; half /= 2) {
      const std::uint32_t below = std::popcount(low_bits(bits, half));
      if (rank < below) continue;
      rank -= below;
      bits >>= half;
      place += half;
    }
    return place;
  }

  // The members of each class before each sheet, and the size of each class. Until build(), the
  // memory is free for another use.
  PrefixSums<kMostClasses> sheets;

 private:
  static constexpr std::uint32_t kSheetWords = kernels::kSheetCells / 64;
  // Eight columns of a sheet: a group in each row, and two words of places.
  static constexpr std::uint32_t kStripCells = kGroupCells * kernels::kSheetRows;
  static constexpr std::uint32_t kSheetStrips = kernels::kSheetCells / kStripCells;

  template <typename Cell>
  void add_strip(const GroupReader<Cell, false>& reader, const Steps<Cell> coding,
                 std::uint32_t strip) {
    const std::uint32_t first =
        strip / kSheetStrips * kernels::kSheetCells + strip % kSheetStrips * kGroupCells;
    std::array<std::uint64_t, kGroupCells> columns{};
    // Several loads are in flight before the first is used.
    constexpr std::uint32_t kRowsAtOnce = 4;
    SPARSESYNC_NO_UNROLL
    for (std::uint32_t row = 0; row < kernels::kSheetRows; row += kRowsAtOnce) {
      std::array<Group<Cell>, kRowsAtOnce> groups;
      SPARSESYNC_UNROLL
      for (std::uint32_t i = 0; i < kRowsAtOnce; ++i) {
        groups[i] = reader.load(first + (row + i) * kernels::kSheetColumns);
      }
      SPARSESYNC_UNROLL
      for (std::uint32_t column = 0; column < kGroupCells; ++column) {
        std::uint64_t bits = 0;
        SPARSESYNC_UNROLL
        for (std::uint32_t i = 0; i < kRowsAtOnce; ++i) {
          bits += spread_[coding.exponent(groups[i].cell(column))] << i;
        }
        columns[column] |= bits << row;
      }
    }
    set_word(2 * strip, columns[0], columns[1], columns[2], columns[3]);
    set_word(2 * strip + 1, columns[4], columns[5], columns[6], columns[7]);
  }

  // One word of the cells after the last whole sheet, whose places are their positions.
  template <typename Cell>
  void add_rest(const GroupReader<Cell, false>& reader, const Steps<Cell> coding,
                std::uint32_t first) {
    std::array<std::uint64_t, kClassBits> bits{};
    SPARSESYNC_NO_UNROLL
    for (std::uint32_t offset = 0; offset < 64; offset += kGroupCells) {
      const Group<Cell> group = reader.load(first + offset);
      std::uint64_t spread = 0;
      SPARSESYNC_UNROLL
      for (std::uint32_t i = 0; i < kGroupCells; ++i)
        spread |= spread_[coding.exponent(group.cell(i))] << i;
      SPARSESYNC_UNROLL
      for (std::uint32_t plane = 0; plane < kClassBits; ++plane)
        bits[plane] |= (spread >> (16 * plane) & 0xFF) << offset;
    }
    SPARSESYNC_UNROLL
    for (std::uint32_t plane = 0; plane < kClassBits; ++plane)
      planes_[plane][first / 64] = bits[plane];
  }

  // Each quarter has 16 bits of each plane.
  void set_word(std::uint32_t word, std::uint64_t a, std::uint64_t b, std::uint64_t c,
                std::uint64_t d) {
    SPARSESYNC_UNROLL
    for (std::uint32_t plane = 0; plane < kClassBits; ++plane) {
      const auto part = [&](std::uint64_t quarter) { return quarter >> (16 * plane) & 0xFFFF; };
      planes_[plane][word] = part(a) | part(b) << 16 | part(c) << 32 | part(d) << 48;
    }
  }

  [[nodiscard]] std::uint64_t members(std::uint32_t cls, std::uint32_t word) const {
    if (word * 64 >= cells_) return 0;
    const std::uint32_t left = cells_ - word * 64;
    std::uint64_t bits = left < 64 ? low_bits(~std::uint64_t{0}, left) : ~std::uint64_t{0};
    SPARSESYNC_UNROLL
    for (std::uint32_t plane = 0; plane < kClassBits; ++plane) {
      bits &= (cls >> plane & 1) != 0 ? planes_[plane][word] : ~planes_[plane][word];
    }
    return bits;
  }

  // For each exponent, the bits of its class, 16 places apart.
  std::array<std::uint64_t, 256> spread_;
  std::array<std::array<std::uint64_t, kTileCells / 64>, kClassBits> planes_;
  std::uint32_t cells_;
};

}  // namespace sparsesync::cuda
