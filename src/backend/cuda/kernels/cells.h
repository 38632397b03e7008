#pragma once

#include "backend/cuda/kernels/cast.h"
#include "backend/cuda/kernels/memory.h"

// Reading a view, by the cell or by the group.
namespace sparsesync::cuda {

inline constexpr std::uint32_t kGroupCells = 8;

// From the view's first cell, in cells.
inline std::int64_t offset_of(const View& view, std::uint32_t position) {
  require_in_bounds(position < view.cells);
  if (view.dimensions == 0) return position;
  std::uint32_t rest = position / view.run;
  std::int64_t offset = position - rest * view.run;
  const std::uint32_t last = view.dimensions - 1U;
  SPARSESYNC_NO_UNROLL
  for (std::uint32_t d = 0; d < last; ++d) {
    offset += rest % view.extents[d] * view.strides[d];
    rest /= view.extents[d];
  }
  return offset + rest * view.strides[last];
}

template <typename Cell>
Cell load_cell(const View& view, std::uint32_t position) {
  const std::int64_t offset = offset_of(view, position);
  if (sizeof(Cell) != 2 || view.to == Float::kNone) return at<Cell>(view.address, offset);
  std::uint32_t wide = 0;
  if (view.from == Float::kF32) {
    wide = at<std::uint32_t>(view.address, offset);
  } else if (view.from == Float::kF64) {
    wide = kernels::f32_of_f64(at<std::uint64_t>(view.address, offset));
  } else {
    const std::uint32_t half = at<std::uint16_t>(view.address, offset);
    wide = view.from == Float::kBF16 ? half << 16 : kernels::f32_of_f16(half);
  }
  return static_cast<Cell>(narrow(wide, view.to));
}

// Eight cells in registers. Every index into it must be a constant once loops are unrolled.
template <typename Cell>
struct alignas(sizeof(Cell) == 1 ? 8 : 16) Group {
  static constexpr std::uint32_t kWords = 2 * sizeof(Cell);
  static constexpr std::uint32_t kBits = 8 * sizeof(Cell);

  [[nodiscard]] Cell cell(std::uint32_t i) const {
    if constexpr (kBits == 64) {
      return words[2 * i] | std::uint64_t{words[2 * i + 1]} << 32;
    } else {
      return static_cast<Cell>(words[i * kBits / 32] >> (i * kBits % 32));
    }
  }

  // Drops the first cell, and makes this one the last.
  void shift_in(Cell value) {
    if constexpr (kBits == 64) {
      shift_in_bits<32>(static_cast<std::uint32_t>(value));
      shift_in_bits<32>(static_cast<std::uint32_t>(value >> 32));
    } else {
      shift_in_bits<kBits>(value);
    }
  }

  std::array<std::uint32_t, kWords> words;

 private:
  template <std::uint32_t kCount>
  void shift_in_bits(std::uint32_t bits) {
    SPARSESYNC_UNROLL
    for (std::uint32_t i = 0; i < kWords; ++i) {
      const std::uint64_t next = i + 1 < kWords ? words[i + 1] : bits;
      words[i] = static_cast<std::uint32_t>((next << 32 | words[i]) >> kCount);
    }
  }
};

// Inlined into every loop that loads groups, it would double the time that the kernels compile in.
template <typename Cell>
__noinline__ Group<Cell> load_one_by_one(const View& view, std::uint32_t first) {
  Group<Cell> group{};
  SPARSESYNC_NO_UNROLL
  for (std::uint32_t position = first; position < first + kGroupCells; ++position) {
    group.shift_in(position < view.cells ? load_cell<Cell>(view, position) : Cell{0});
  }
  return group;
}

// Keeps in registers what it takes to load most groups with one or two wide loads. Without
// kCastsWide, a view that is cast is read a cell at a time.
template <typename Cell, bool kCastsWide = true>
class GroupReader {
 public:
  explicit GroupReader(const View& view)
      : view_(view),
        address_(view.address),
        cells_(view.cells),
        to_(view.to),
        is_strided_(view.dimensions != 0),
        is_wide_((!is_strided_ || view.run % kGroupCells == 0) &&
                 (to_ == Float::kNone || (kCastsWide && view.from == Float::kF32))) {}

  // Of the group at `first`, if one aligned access reaches it, and otherwise zero.
  [[nodiscard]] Address address_of(std::uint32_t first) const {
    if (!is_wide_ || first + kGroupCells > cells_) return 0;
    const std::int64_t offset = is_strided_ ? offset_of(view_, first) : first;
    const Address address = address_ + offset * (is_cast() ? 4 : sizeof(Cell));
    return address % alignof(Group<Cell>) == 0 ? address : 0;
  }

  // `first` is a multiple of eight. Cells past the end are zeros.
  [[nodiscard]] Group<Cell> load(std::uint32_t first) const {
    const Address address = address_of(first);
    if (address == 0) return load_one_by_one<Cell>(view_, first);
    if (!is_cast()) return at<Group<Cell>>(address);
    const Group<std::uint32_t> wide = at<Group<std::uint32_t>>(address);
    Group<Cell> group{};
    SPARSESYNC_UNROLL
    for (std::uint32_t i = 0; i < kGroupCells; ++i) {
      group.words[i / 2 % group.kWords] |= narrow(wide.cell(i), to_) << (i % 2 * 16);
    }
    return group;
  }

 private:
  [[nodiscard]] bool is_cast() const {
    return kCastsWide && sizeof(Cell) == 2 && to_ != Float::kNone;
  }

  const View& view_;
  Address address_;
  std::uint32_t cells_;
  Float to_;
  bool is_strided_;
  bool is_wide_;
};

}  // namespace sparsesync::cuda
