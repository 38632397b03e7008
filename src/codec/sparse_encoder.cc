#include <memory>
#include <utility>

#include "base/thread_scratch.h"
#include "codec/boundaries.h"
#include "codec/class_fit.h"
#include "codec/sparse_route.h"
#include "codec/steps.h"
#include "codec/subset.h"
#include "codec/tag.h"
#include "kernels/ranks.h"
#include "kernels/sheets.h"
#include "sparsesync/error.h"

namespace sparsesync {
namespace {

struct EncoderScratch {
  std::unique_ptr<kernels::ClassIndex> index = std::make_unique<kernels::ClassIndex>();

  std::vector<std::uint32_t> tags;
  std::vector<std::uint32_t> sorted_tags;
  Buffer sizes;
  Buffer sorted_sizes;
  std::vector<std::uint32_t> items;
};

EncoderScratch& encoder_scratch() {
  thread_local auto& scratch = make_thread_scratch<EncoderScratch>();
  return scratch;
}

// The classes come from a second reading of the old cells, which may be a caller's live memory.
void require_members(std::span<const std::uint32_t> ranks, std::size_t class_size) {
  std::uint32_t is_wrong = !ranks.empty() && ranks.back() >= class_size ? 1 : 0;
  for (std::size_t i = 1; i < ranks.size(); ++i) is_wrong |= ranks[i] <= ranks[i - 1] ? 1 : 0;
  if (is_wrong == 0) return;
  throw MismatchError(
      "the old weights changed while they were read. Keep them still during the call.");
}

// Its loops use locals, because a store through a byte pointer would reload every member.
template <typename Cell>
class SparseEncoder {
 public:
  explicit SparseEncoder(const ChangeScan& scan)
      : scan_(scan),
        count_(scan.changes().count),
        tags_(room_for(scratch_.tags, count_)),
        sizes_(room_for(scratch_.sizes, count_ * sizeof(Cell))),
        items_(room_for(scratch_.items, count_)) {}

  void put(BitWriter& writer, CachePrefetch& ahead) {
    describe_changes();
    starts_[1] = static_cast<std::uint32_t>(count_);
    if (scan_.format().exponent_mask != 0) sort_by_class();
    put_boundaries(writer, boundaries_);
    put_positions(writer, ahead);
    put_signs(writer);
    put_sizes(writer);
  }

 private:
  void describe_changes() {
    const Steps<Cell> coding(scan_.format());
    const std::size_t cells = scan_.cells();
    const std::span<const std::uint32_t> positions = scan_.changes().positions();
    const std::uint8_t* old_bits = scan_.changes().old_bits.data();
    const std::uint8_t* new_bits = scan_.changes().new_bits.data();
    std::uint32_t* tags = tags_;
    std::uint8_t* sizes = sizes_;
    for (std::size_t i = 0; i < positions.size(); ++i) {
      const auto old_cell = load<Cell>(old_bits, i);
      const Cell step = coding.between(old_cell, load<Cell>(new_bits, i));
      const Cell fill = Steps<Cell>::sign_fill(step);
      const Cell size = Steps<Cell>::negate_if(step, fill);
      store(sizes, i, size);
      tags[i] = Tag::make(kernels::place_of(positions[i], cells), size != 1,
                          coding.exponent(old_cell), fill & 1);
    }
  }

  void sort_by_class() {
    StepCounts steps{};
    for (const std::uint32_t tag : std::span(tags_, count_))
      ++steps[Tag::exponent(tag)][Tag::is_large(tag)];
    boundaries_ = ClassFit().fit(steps, count_);
    if (boundaries_.classes == 1) return;
    std::array<std::uint8_t, 256> class_of;
    for (std::size_t cls = 0, first = 0; cls < boundaries_.classes; ++cls) {
      const std::size_t end = cls + 1 < boundaries_.classes ? boundaries_.at[cls] : steps.size();
      std::uint32_t start = starts_[cls];
      for (std::size_t exponent = first; exponent < end; ++exponent)
        start += steps[exponent][0] + steps[exponent][1];
      starts_[cls + 1] = start;
      std::fill(class_of.data() + first, class_of.data() + end, cls);
      first = end;
    }
    const std::uint32_t* tags = std::exchange(tags_, room_for(scratch_.sorted_tags, count_));
    const std::uint8_t* sizes =
        std::exchange(sizes_, room_for(scratch_.sorted_sizes, count_ * sizeof(Cell)));
    std::uint32_t* sorted_tags = tags_;
    std::uint8_t* sorted_sizes = sizes_;
    ClassStarts next = starts_;
    for (std::size_t first = 0; first < count_; first += UINT8_MAX) {
      // A byte for each class, in a register: counters in memory would make each change wait.
      std::uint64_t taken = 0;
      const std::size_t end = std::min<std::size_t>(count_, first + UINT8_MAX);
      for (std::size_t i = first; i < end; ++i) {
        const std::size_t cls = class_of[Tag::exponent(tags[i])];
        const std::size_t slot = next[cls] + (taken >> 8 * cls & 0xFF);
        taken += std::uint64_t{1} << 8 * cls;
        sorted_tags[slot] = tags[i];
        store(sorted_sizes, slot, load<Cell>(sizes, i));
      }
      for (std::size_t cls = 0; cls < kernels::kMostClasses; ++cls)
        next[cls] += taken >> 8 * cls & 0xFF;
    }
  }

  [[nodiscard]] std::size_t changed_in(std::size_t cls) const {
    return starts_[cls + 1] - starts_[cls];
  }

  void put_positions(BitWriter& writer, CachePrefetch& ahead) {
    kernels::ClassIndex& index = *scratch_.index;
    const bool is_classed = boundaries_.classes > 1;
    if (is_classed)
      kernels::index_classes(scan_.format(), scan_.old_cells(), boundaries_, ahead, index);
    std::transform(tags_, tags_ + count_, items_, Tag::item);
    SubsetCoder subsets;
    for (std::size_t cls = 0; cls < boundaries_.classes; ++cls) {
      const std::span<std::uint32_t> cells(items_ + starts_[cls], changed_in(cls));
      if (is_classed) {
        kernels::places_to_ranks(index, cls, cells);
        require_members(cells, index.counts[cls].size);
      }
      subsets.put(writer, cells, is_classed ? index.counts[cls].size : scan_.cells(),
                  span_of(boundaries_, cls));
    }
  }

  void put_signs(BitWriter& writer) const {
    BitWriter local = writer;
    std::array<std::uint8_t, 256> signs;
    for (std::size_t first = 0; first < count_; first += signs.size()) {
      const std::size_t count = std::min(signs.size(), count_ - first);
      const std::uint32_t* tags = tags_ + first;
      signs.fill(0);
      for (std::size_t i = 0; i < count; ++i) signs[i] = Tag::sign(tags[i]);
      for (std::size_t i = 0; i < count; i += 8) {
        local.put(gather_low_bits(load<std::uint64_t>(&signs[i])),
                  std::min<unsigned>(8, count - i));
      }
    }
    writer = local;
  }

  [[nodiscard]] bool has_large_steps(std::size_t cls) const {
    std::uint32_t any = 0;
    for (const std::uint32_t tag : std::span(tags_ + starts_[cls], changed_in(cls))) any |= tag;
    return Tag::is_large(any) != 0;
  }

  void put_sizes(BitWriter& writer) {
    std::size_t classes = boundaries_.classes;
    while (classes > 0 && !has_large_steps(classes - 1)) --classes;
    writer.put(classes, width_of(boundaries_.classes));
    if (classes == 0) return;
    const std::uint32_t* tags = tags_;
    const std::uint8_t* sizes = sizes_;
    SubsetCoder subsets;
    std::size_t count = 0;
    for (std::size_t cls = 0; cls < classes; ++cls) {
      const std::uint32_t first = starts_[cls];
      const std::size_t changed = changed_in(cls);
      std::uint32_t* large = items_ + count;
      std::size_t found = 0;
      for (std::uint32_t i = 0; i < changed; ++i) {
        large[found] = i;
        found += Tag::is_large(tags[first + i]);
      }
      subsets.put(writer, {large, found}, changed, span_of(boundaries_, cls));
      for (std::size_t i = 0; i < found; ++i) large[i] += first;
      count += found;
    }
    PivotFit<Cell> fit;
    for (std::size_t i = 0; i < count; i += PivotFit<Cell>::stride(count)) {
      fit.add(load<Cell>(sizes, items_[i]) - 2, Tag::exponent(tags[items_[i]]));
    }
    const int pivot = fit.pivot();
    BitWriter local = writer;
    local.put(static_cast<std::uint64_t>(pivot), kPivotBits);
    for (const std::uint32_t i : std::span(items_, count)) {
      local.put_size(load<Cell>(sizes, i) - 2U, Steps<Cell>::order(pivot, Tag::exponent(tags[i])));
    }
    writer = local;
  }

  EncoderScratch& scratch_ = encoder_scratch();
  const ChangeScan& scan_;
  std::size_t count_;
  ClassBoundaries boundaries_;
  ClassStarts starts_{};
  std::uint32_t* tags_;
  std::uint8_t* sizes_;
  std::uint32_t* items_;  // Of the subset that is being coded.
};

}  // namespace

std::size_t sparse_bound_bytes(const ChangeScan& scan) {
  return scan.changes().count * (2 * scan.format().bytes + 8) + scan.cells() / 4 + 256;
}

void put_sparse(BitWriter& writer, const ChangeScan& scan, CachePrefetch& ahead) {
  with_cell_type(scan.format().bytes,
                 [&]<typename Cell>(Cell) { SparseEncoder<Cell>(scan).put(writer, ahead); });
}

}  // namespace sparsesync
