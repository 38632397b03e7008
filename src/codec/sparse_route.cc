#include "codec/sparse_route.h"

#include <memory>

#include "codec/class_fit.h"
#include "codec/steps.h"
#include "codec/subset.h"
#include "kernels/classes.h"
#include "kernels/scan.h"

namespace sparsesync {
namespace {

using kernels::ClassBoundaries;
using kernels::kMostClasses;

struct Scratch {
  std::unique_ptr<kernels::ClassIndex> index = std::make_unique<kernels::ClassIndex>();
  Buffer exponents;
  std::vector<std::uint32_t> cells;
  std::vector<std::uint64_t> steps;
  std::vector<std::uint32_t> large;
};

Scratch& thread_scratch() {
  thread_local Scratch scratch;
  return scratch;
}

void put_boundaries(BitWriter& writer, const ClassBoundaries& boundaries) {
  writer.put(boundaries.classes - 1, 3);
  if (boundaries.classes > 1) writer.put(boundaries.at[0], 8);
  for (std::size_t i = 1; i + 1 < boundaries.classes; ++i) {
    writer.put_elias(boundaries.at[i] - boundaries.at[i - 1] - 1U, 0);
  }
}

ClassBoundaries take_boundaries(BitReader& reader) {
  ClassBoundaries boundaries{reader.take(3) + 1};
  if (boundaries.classes > 1) boundaries.at[0] = static_cast<std::uint8_t>(reader.take(8));
  for (std::size_t i = 1; i + 1 < boundaries.classes; ++i) {
    const std::uint64_t gap = reader.take_elias(0);
    if (gap >= 255U - boundaries.at[i - 1]) fail_bad_chunk();
    boundaries.at[i] = static_cast<std::uint8_t>(boundaries.at[i - 1] + gap + 1);
  }
  return boundaries;
}

template <typename Cell>
class SparseEncoder {
 public:
  explicit SparseEncoder(const ChangeScan& scan)
      : scan_(scan),
        count_(scan.changes().count),
        coding_(scan.format()),
        cells_(room_for(scratch_.cells, count_)),
        steps_(room_for(scratch_.steps, count_)),
        exponents_(room_for(scratch_.exponents, count_)),
        large_(room_for(scratch_.large, count_)) {}

  void put(BitWriter& writer) {
    const ExponentCounts changed = count_exponents();
    ClassBoundaries boundaries;
    if (scan_.format().exponent_mask != 0) {
      boundaries = fit_classes(changed, scan_.exponents(), scan_.cells());
    }
    const bool is_classed = boundaries.classes > 1;
    kernels::ClassIndex& index = *scratch_.index;
    if (is_classed)
      kernels::index_classes(scan_.exponents(), scan_.cells(), boundaries, scan_.old_cells(),
                             index);
    sort_by_class(changed, boundaries);
    const int pivot = find_large_steps(boundaries.classes);
    writer.put(static_cast<std::uint64_t>(pivot), kPivotBits);
    put_boundaries(writer, boundaries);
    for (std::size_t cls = 0; cls < boundaries.classes; ++cls) {
      const std::span<std::uint32_t> cells(cells_ + starts_[cls], cells_ + starts_[cls + 1]);
      if (is_classed) kernels::positions_to_ranks(index, cls, cells);
      put_subset(writer, cells, is_classed ? index.size_of(cls) : scan_.cells());
      if (!cells.empty()) put_steps(writer, cls, pivot);
    }
  }

 private:
  static Cell magnitude(std::uint64_t step) {
    const auto cell = static_cast<Cell>(step);
    return Steps<Cell>::negate_if(cell, Steps<Cell>::sign_fill(cell));
  }

  [[nodiscard]] ExponentCounts count_exponents() const {
    ExponentCounts counts{};
    const std::uint8_t* old_bits = scan_.changes().old_bits.data();
    for (std::size_t i = 0; i < count_; ++i) ++counts[coding_.exponent(load<Cell>(old_bits, i))];
    return counts;
  }

  void sort_by_class(const ExponentCounts& changed, const ClassBoundaries& boundaries) {
    std::array<std::uint8_t, 256> class_of;
    std::array<std::uint32_t, kMostClasses> next{};
    for (std::size_t cls = 0, exponent = 0; cls < boundaries.classes; ++cls) {
      next[cls] = starts_[cls + 1] = starts_[cls];
      const std::size_t end = cls + 1 < boundaries.classes ? boundaries.at[cls] : class_of.size();
      for (; exponent < end; ++exponent) {
        class_of[exponent] = static_cast<std::uint8_t>(cls);
        starts_[cls + 1] += changed[exponent];
      }
    }
    // Locals, because a store through a byte pointer would reload every member.
    const Steps<Cell> coding = coding_;
    const std::span<const std::uint32_t> positions = scan_.changes().positions();
    const std::uint8_t* old_bits = scan_.changes().old_bits.data();
    const std::uint8_t* new_bits = scan_.changes().new_bits.data();
    std::uint32_t* cells = cells_;
    std::uint64_t* steps = steps_;
    std::uint8_t* exponents = exponents_;
    for (std::size_t i = 0; i < positions.size(); ++i) {
      const auto old_cell = load<Cell>(old_bits, i);
      const int exponent = coding.exponent(old_cell);
      const std::uint32_t slot = next[class_of[exponent]]++;
      cells[slot] = positions[i];
      steps[slot] = coding.between(old_cell, load<Cell>(new_bits, i));
      exponents[slot] = static_cast<std::uint8_t>(exponent);
    }
  }

  // Lists the steps of more than one in each class, and returns the pivot that suits them.
  int find_large_steps(std::size_t classes) {
    PivotFit fit;
    for (std::size_t cls = 0; cls < classes; ++cls) {
      const std::uint32_t first = starts_[cls];
      const std::uint32_t count = starts_[cls + 1] - first;
      std::uint32_t* large = large_ + first;
      std::size_t found = 0;
      for (std::uint32_t i = 0; i < count; ++i) {
        large[found] = i;
        found += magnitude(steps_[first + i]) > 1 ? 1 : 0;
      }
      large_counts_[cls] = found;
      for (const std::uint32_t i : std::span(large, found)) {
        fit.add(magnitude(steps_[first + i]) - 2U, exponents_[first + i]);
      }
    }
    return fit.pivot();
  }

  void put_steps(BitWriter& writer, std::size_t cls, int pivot) const {
    const std::size_t count = starts_[cls + 1] - starts_[cls];
    const std::uint64_t* steps = steps_ + starts_[cls];
    const std::uint8_t* exponents = exponents_ + starts_[cls];
    for (std::size_t first = 0; first < count; first += kBitsAtOnce) {
      const auto group = static_cast<unsigned>(std::min<std::size_t>(kBitsAtOnce, count - first));
      std::uint64_t signs = 0;
      for (unsigned i = group; i-- > 0;) {
        signs = signs * 2 + (steps[first + i] >> (Steps<Cell>::kBits - 1));
      }
      writer.put(signs, group);
    }
    const std::span<const std::uint32_t> large(large_ + starts_[cls], large_counts_[cls]);
    put_subset(writer, large, count);
    BitWriter local = writer;
    for (const std::uint32_t i : large) {
      local.put_elias(magnitude(steps[i]) - 2U, Steps<Cell>::order(pivot, exponents[i]));
    }
    writer = local;
  }

  Scratch& scratch_ = thread_scratch();
  const ChangeScan& scan_;
  std::size_t count_;
  Steps<Cell> coding_;
  // The changes sorted by class, each class starting at its entry of `starts_`.
  std::uint32_t* cells_;
  std::uint64_t* steps_;
  std::uint8_t* exponents_;
  std::uint32_t* large_;
  std::array<std::uint32_t, kMostClasses + 1> starts_{};
  std::array<std::size_t, kMostClasses> large_counts_{};
};

template <typename Cell>
void take_steps(BitReader& reader, const Steps<Cell> coding, int pivot,
                const std::uint8_t* old_cells, std::span<const std::uint32_t> positions,
                Changes& changes) {
  std::uint8_t* old_bits = changes.old_bits.data() + changes.count * sizeof(Cell);
  std::uint8_t* new_bits = changes.new_bits.data() + changes.count * sizeof(Cell);
  // Every step is first taken to be one long, and the few large ones are then corrected.
  for (std::size_t first = 0; first < positions.size(); first += kBitsAtOnce) {
    const std::size_t end = std::min(positions.size(), first + kBitsAtOnce);
    std::uint64_t signs = reader.take(static_cast<unsigned>(end - first));
    for (std::size_t i = first; i < end; ++i, signs >>= 1) {
      const auto old_cell = load<Cell>(old_cells, positions[i]);
      store(old_bits, i, old_cell);
      store(new_bits, i, coding.after(old_cell, static_cast<Cell>(1 - 2 * (signs & 1))));
    }
  }
  std::uint32_t* room = room_for(thread_scratch().large, positions.size());
  const std::span<const std::uint32_t> large = take_subset(reader, room, positions.size());
  BitReader local = reader;
  for (const std::uint32_t i : large) {
    const auto old_cell = load<Cell>(old_bits, i);
    const Cell fill = Steps<Cell>::sign_fill(coding.between(old_cell, load<Cell>(new_bits, i)));
    const auto size = static_cast<Cell>(
        local.take_elias(Steps<Cell>::order(pivot, coding.exponent(old_cell))) + 2);
    store(new_bits, i, coding.after(old_cell, Steps<Cell>::negate_if(size, fill)));
  }
  reader = local;
  changes.count += positions.size();
}

}  // namespace

std::size_t sparse_bound_bytes(const ChangeScan& scan) {
  return scan.changes().count * (2 * scan.format().bytes + 8) + scan.cells() / 4 + 128;
}

void put_sparse(BitWriter& writer, const ChangeScan& scan) {
  with_cell_type(scan.format().bytes,
                 [&]<typename Cell>(Cell) { SparseEncoder<Cell>(scan).put(writer); });
}

void take_sparse(BitReader& reader, const CellFormat& format, Bytes old_cells, Changes& changes) {
  const std::size_t count = old_cells.size() / format.bytes;
  const auto pivot = static_cast<int>(reader.take(kPivotBits));
  const ClassBoundaries boundaries = take_boundaries(reader);
  const bool is_classed = boundaries.classes > 1;
  Scratch& scratch = thread_scratch();
  if (is_classed) {
    std::uint8_t* exponents = room_for(scratch.exponents, count + 64);
    kernels::extract_exponents(format, old_cells.data(), count, exponents);
    kernels::index_classes(exponents, count, boundaries, old_cells, *scratch.index);
  }
  for (std::size_t cls = 0; cls < boundaries.classes; ++cls) {
    const std::span<std::uint32_t> cells =
        take_subset(reader, changes.position_room.data() + changes.count,
                    is_classed ? scratch.index->size_of(cls) : count);
    if (cells.empty()) continue;
    if (is_classed) kernels::ranks_to_positions(*scratch.index, cls, cells);
    with_cell_type(format.bytes, [&]<typename Cell>(Cell) {
      take_steps(reader, Steps<Cell>(format), pivot, old_cells.data(), cells, changes);
    });
  }
}

}  // namespace sparsesync
