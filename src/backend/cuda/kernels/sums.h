#pragma once

#include "backend/cuda/kernels/cells.h"

// The keyed sum of kernels/sum.h.
namespace sparsesync::cuda {

using kernels::kBlockWords;
using kernels::kSumLanes;
using kernels::SumLanes;

template <typename Cell>
inline constexpr std::uint32_t kCellWords = sizeof(Cell) == 1 ? 1 : sizeof(Cell) / 2;

// A byte is unsigned, and a 16-bit word signed.
template <typename Cell>
std::uint32_t word_of(Cell cell, std::uint32_t word) {
  if (sizeof(Cell) == 1) return static_cast<std::uint32_t>(cell);
  return static_cast<std::uint32_t>(static_cast<std::int16_t>(cell >> (16 * word)));
}

inline std::uint32_t lane_key(std::uint64_t mixed, std::uint32_t lane) {
  return static_cast<std::uint32_t>(kernels::word_key(mixed, lane));
}

// Adds what a change at one position makes the sum gain.
template <typename Cell>
void add_change(SumLanes& gain, const View& numbers, std::uint32_t position, Cell from, Cell to) {
  const std::uint64_t first = (numbers.address + offset_of(numbers, position)) * kCellWords<Cell>;
  const SumLanes block = kernels::block_keys(first / kBlockWords);
  SPARSESYNC_UNROLL
  for (std::uint32_t word = 0; word < kCellWords<Cell>; ++word) {
    const std::uint64_t mixed = kernels::splitmix64(first % kBlockWords + word);
    const std::uint32_t rise = word_of(to, word) - word_of(from, word);
    SPARSESYNC_UNROLL
    for (std::uint32_t lane = 0; lane < kSumLanes; ++lane) {
      gain[lane] += rise * lane_key(mixed, lane) * block[lane];
    }
  }
}

inline void add_atomically(SumLanes& total, const SumLanes& mine) {
  SPARSESYNC_UNROLL
  for (std::uint32_t lane = 0; lane < kSumLanes; ++lane) atomicAdd(&total[lane], mine[lane]);
}

// The keys that one tile's words can have, in shared memory.
struct TileKeys {
  static constexpr std::uint32_t kMostBlocks = kTileCells * 4 / kBlockWords + 1;

  // Every thread calls it, and a barrier must follow.
  void fill(const View& numbers, std::uint32_t cell_words) {
    const std::uint64_t first = numbers.address * cell_words;
    const std::uint64_t end = first + (offset_of(numbers, numbers.cells - 1) + 1) * cell_words;
    for (std::uint32_t i = threadIdx.x; i < kBlockWords; i += kBlockThreads) {
      words[i] = kernels::splitmix64(i);
    }
    for (std::uint32_t i = threadIdx.x; (first / kBlockWords + i) * kBlockWords < end;
         i += kBlockThreads) {
      blocks[i] = kernels::block_keys(first / kBlockWords + i);
    }
  }

  std::array<std::uint64_t, kBlockWords> words;
  std::array<SumLanes, kMostBlocks> blocks;
};

// Sums one thread's groups. In a contiguous chunk they lie whole blocks of words apart, so they all
// have the same word keys, which stay in registers.
template <typename Cell>
class GroupSummer {
 public:
  GroupSummer(const TileKeys& keys, const View& numbers)
      : keys_(keys),
        numbers_(numbers),
        first_word_(numbers.address * kCellWords<Cell> % kBlockWords),
        is_strided_(numbers.dimensions != 0),
        has_whole_groups_(!is_strided_ || numbers.run % kGroupCells == 0) {}

  // Cells past the chunk's end are zeros.
  void add(Group<Cell> group, std::uint32_t first) {
    const std::uint32_t word = word_at(first);
    if (!has_whole_groups_ || word % kBlockWords + kGroupCells * kCellWords < Cell >> kBlockWords) {
      return add_one_by_one(group, first);
    }
    SumLanes sum{};
    SPARSESYNC_UNROLL
    for (std::uint32_t part = 0; part < kCellWords<Cell>; ++part) {
      hold_keys(word % kBlockWords + part * kHeldWords);
      SPARSESYNC_UNROLL
      for (std::uint32_t i = 0; i < kHeldWords; ++i) {
        const std::uint32_t index = part * kHeldWords + i;
        const std::uint32_t value =
            word_of(group.cell(index / kCellWords<Cell>), index % kCellWords<Cell>);
        SPARSESYNC_UNROLL
        for (std::uint32_t lane = 0; lane < kSumLanes; ++lane) sum[lane] += value * held_[i][lane];
      }
    }
    add_weighted(sum, word);
  }

  [[nodiscard]] const SumLanes& total() const { return total_; }

 private:
  static constexpr std::uint32_t kHeldWords = 8;

  // From the start of the chunk's first block of words.
  [[nodiscard]] std::uint32_t word_at(std::uint32_t position) const {
    const auto offset =
        is_strided_ ? static_cast<std::uint32_t>(offset_of(numbers_, position)) : position;
    return first_word_ + offset * kCellWords<Cell>;
  }

  void hold_keys(std::uint32_t first) {
    if (first == first_held_) return;
    first_held_ = first;
    SPARSESYNC_UNROLL
    for (std::uint32_t i = 0; i < kHeldWords; ++i) {
      const std::uint64_t mixed = keys_.words[first + i];
      SPARSESYNC_UNROLL
      for (std::uint32_t lane = 0; lane < kSumLanes; ++lane) held_[i][lane] = lane_key(mixed, lane);
    }
  }

  void add_weighted(const SumLanes& sum, std::uint32_t word) {
    const SumLanes& block = keys_.blocks[word / kBlockWords];
    SPARSESYNC_UNROLL
    for (std::uint32_t lane = 0; lane < kSumLanes; ++lane) total_[lane] += sum[lane] * block[lane];
  }

  void add_one_by_one(Group<Cell> group, std::uint32_t first) {
    const std::uint32_t end = std::min(first + kGroupCells, numbers_.cells);
    SPARSESYNC_NO_UNROLL
    for (std::uint32_t position = first; position < end; ++position, group.shift_in(0)) {
      const std::uint32_t word = word_at(position);
      SumLanes sum{};
      SPARSESYNC_UNROLL
      for (std::uint32_t i = 0; i < kCellWords<Cell>; ++i) {
        const std::uint64_t mixed = keys_.words[word % kBlockWords + i];
        SPARSESYNC_UNROLL
        for (std::uint32_t lane = 0; lane < kSumLanes; ++lane) {
          sum[lane] += word_of(group.cell(0), i) * lane_key(mixed, lane);
        }
      }
      add_weighted(sum, word);
    }
  }

  const TileKeys& keys_;
  const View& numbers_;
  std::uint32_t first_word_;
  bool is_strided_;
  bool has_whole_groups_;
  std::uint32_t first_held_ = ~0U;
  std::array<SumLanes, kHeldWords> held_{};
  SumLanes total_{};
};

}  // namespace sparsesync::cuda
