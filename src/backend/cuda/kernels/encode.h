#pragma once

#include "backend/cuda/kernels/classes.h"
#include "backend/cuda/kernels/subsets.h"
#include "codec/class_fit.h"
#include "codec/route.h"
#include "codec/tag.h"

// The sparse route's encoder. A block sorts a chunk's changes by class and ranks them. The bit
// stream is serial, so in a second kernel each thread writes one chunk's.
namespace sparsesync::cuda {

struct RankShared {
  ClassIndex index;
  StepCounts steps;
  ClassFit fit;
  ClassBoundaries boundaries;
};

template <typename Cell>
class Ranker {
 public:
  Ranker(const EncodeTask& task, const ListTask& list)
      : task_(task),
        changes_(list.changes),
        old_cells_(at<ScanTask>(list.scan).before),
        coding_(task.format) {}

  void run() {
    fit_classes();
    sort_by_class();
    auto& state = at<ChunkState>(task_.state);
    if (shared_.boundaries.classes == 1) {
      if (threadIdx.x == 0) state.class_sizes[0] = old_cells_.cells;
      return;
    }
    shared_.index.build(old_cells_, coding_, shared_.boundaries);
    if (threadIdx.x == 0) state.class_sizes = shared_.index.sheets.totals;
    for (std::uint32_t i = threadIdx.x; i < changes_.count; i += kBlockThreads) {
      const std::uint32_t tag = at(task_.tags, i);
      const std::uint32_t cls = class_of(shared_.boundaries, Tag::exponent(tag));
      at(task_.tags, i) = tag - Tag::item(tag) + shared_.index.rank_of(cls, Tag::item(tag));
    }
  }

 private:
  struct Change {
    int exponent;
    Cell size;
    std::uint32_t sign;
  };

  [[nodiscard]] Change change(std::uint32_t i) const {
    const Cell from = at<Cell>(changes_.old_cells, i);
    const Cell step = coding_.between(from, at<Cell>(changes_.new_cells, i));
    const Cell fill = Steps<Cell>::sign_fill(step);
    return {coding_.exponent(from), Steps<Cell>::negate_if(step, fill), fill & 1U};
  }

  void fit_classes() {
    shared_.steps[threadIdx.x] = {};
    __syncthreads();
    for (std::uint32_t i = threadIdx.x; i < changes_.count; i += kBlockThreads) {
      const Change one = change(i);
      atomicAdd(&shared_.steps[one.exponent][one.size != 1 ? 1 : 0], 1U);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      shared_.boundaries = task_.format.exponent_mask != 0
                               ? shared_.fit.fit(shared_.steps, changes_.count)
                               : ClassBoundaries{};
    }
    __syncthreads();
  }

  // Each thread takes neighbouring changes, so that the order within a class is kept.
  void sort_by_class() {
    auto& slots = shared_.index.sheets;
    const std::uint32_t share = (changes_.count + kBlockThreads - 1) / kBlockThreads;
    const std::uint32_t first = threadIdx.x * share;
    const std::uint32_t end = std::min(first + share, changes_.count);
    for (std::uint32_t cls = 0; cls < kMostClasses; ++cls) slots.counts[cls][threadIdx.x] = 0;
    for (std::uint32_t i = first; i < end; ++i) {
      ++slots.counts[class_of(shared_.boundaries, change(i).exponent)][threadIdx.x];
    }
    slots.accumulate();
    auto& state = at<ChunkState>(task_.state);
    if (threadIdx.x == 0) state.boundaries = shared_.boundaries;
    for (std::uint32_t cls = 0, start = 0; cls <= kMostClasses; ++cls) {
      if (threadIdx.x == 0) state.starts[cls] = start;
      if (cls == kMostClasses) break;
      slots.counts[cls][threadIdx.x] += start;
      start += slots.totals[cls];
    }
    for (std::uint32_t i = first; i < end; ++i) {
      const Change one = change(i);
      const std::uint32_t slot =
          slots.counts[class_of(shared_.boundaries, one.exponent)][threadIdx.x]++;
      const std::uint32_t place =
          kernels::place_of(at<std::uint32_t>(changes_.positions, i), old_cells_.cells);
      at(task_.tags, slot) = Tag::make(place, one.size != 1, one.exponent, one.sign);
      at(task_.sizes, slot) = one.size;
    }
  }

  RankShared& shared_ = shared_of<Kernel::kRank, RankShared>();
  const EncodeTask& task_;
  const ChangeList changes_;
  const View& old_cells_;
  const Steps<Cell> coding_;
};

class Coder {
 public:
  explicit Coder(const EncodeTask& task)
      : state_(at<ChunkState>(task.state)),
        tags_(task.tags),
        sizes_(task.sizes),
        cell_bytes_(task.format.bytes),
        writer_(task.payload) {
    writer_.put(static_cast<std::uint8_t>(Route::kSparse), kRouteBits);
    writer_.put(task.format.exponent_mask != 0 ? 1 : 0, 1);
  }

  std::uint32_t run() {
    put_boundaries(writer_, state_.boundaries);
    put_ranks();
    put_sizes(put_signs());
    return writer_.finish();
  }

 private:
  void put_ranks() {
    RarityCoder rarities;
    for (std::size_t cls = 0; cls < state_.boundaries.classes; ++cls) {
      const std::uint32_t first = state_.starts[cls];
      const std::uint32_t end = state_.starts[cls + 1];
      put_subset(writer_, rarities, end - first, state_.class_sizes[cls],
                 span_of(state_.boundaries, cls), [&](auto visit) {
                   SPARSESYNC_NO_UNROLL
                   for (std::uint32_t i = first; i < end; ++i) visit(Tag::item(at(tags_, i)));
                 });
    }
  }

  // Returns one more than the index of the last change whose step is large, or zero.
  std::uint32_t put_signs() {
    std::uint32_t large_end = 0;
    for (std::uint32_t first = 0; first < tags_.size; first += 32) {
      const std::uint32_t count = std::min(32U, tags_.size - first);
      std::uint32_t signs = 0;
      for (std::uint32_t i = 0; i < count; ++i) {
        const std::uint32_t tag = at(tags_, first + i);
        signs |= Tag::sign(tag) << i;
        if (Tag::is_large(tag) != 0) large_end = first + i + 1;
      }
      writer_.put(signs, count);
    }
    return large_end;
  }

  template <typename Visit>
  void for_each_large(std::uint32_t first, std::uint32_t end, Visit visit) const {
    SPARSESYNC_NO_UNROLL
    for (std::uint32_t i = first; i < end; ++i) {
      if (Tag::is_large(at(tags_, i)) != 0) visit(i);
    }
  }

  void put_sizes(std::uint32_t large_end) {
    std::size_t classes = 0;
    while (state_.starts[classes] < large_end) ++classes;
    writer_.put(classes, width_of(state_.boundaries.classes));
    if (classes == 0) return;
    RarityCoder rarities;
    std::uint32_t all_large = 0;
    for (std::size_t cls = 0; cls < classes; ++cls) {
      const std::uint32_t first = state_.starts[cls];
      const std::uint32_t end = state_.starts[cls + 1];
      std::uint32_t large = 0;
      for_each_large(first, end, [&](std::uint32_t) { ++large; });
      put_subset(writer_, rarities, large, end - first, span_of(state_.boundaries, cls),
                 [&](auto visit) {
                   for_each_large(first, end, [&](std::uint32_t i) { visit(i - first); });
                 });
      all_large += large;
    }
    with_coded_cell(cell_bytes_,
                    [&](auto cell) { put_large_sizes<decltype(cell)>(large_end, all_large); });
  }

  template <typename Cell>
  void put_large_sizes(std::uint32_t large_end, std::uint32_t large) {
    const int pivot = fit_pivot<Cell>(large_end, large);
    writer_.put(static_cast<std::uint64_t>(pivot), kPivotBits);
    for_each_large(0, large_end, [&](std::uint32_t i) {
      writer_.put_size(at(sizes_, i) - 2, Steps<Cell>::order(pivot, Tag::exponent(at(tags_, i))));
    });
  }

  template <typename Cell>
  [[nodiscard]] int fit_pivot(std::uint32_t large_end, std::uint32_t large) const {
    PivotFit<Cell> fit;
    const auto stride = static_cast<std::uint32_t>(PivotFit<Cell>::stride(large));
    std::uint32_t to_skip = 0;
    for_each_large(0, large_end, [&](std::uint32_t i) {
      if (to_skip-- != 0) return;
      to_skip = stride - 1;
      fit.add(static_cast<Cell>(at(sizes_, i) - 2), Tag::exponent(at(tags_, i)));
    });
    return fit.pivot();
  }

  const ChunkState& state_;
  const Array<std::uint32_t> tags_;
  const Array<std::uint32_t> sizes_;
  const std::size_t cell_bytes_;
  WordWriter writer_;
};

}  // namespace sparsesync::cuda
