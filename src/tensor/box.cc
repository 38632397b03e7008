#include "tensor/box.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/bounds.h"
#include "base/fail.h"
#include "base/raw.h"
#include "base/thread_scratch.h"
#include "tensor/dtype.h"

namespace sparsesync {
namespace {

// A transposed view has runs of one cell, and a call to memcpy for each would be slow.
void copy_run(std::uint8_t* to, const std::uint8_t* from, std::size_t bytes) {
  if (bytes == 2) {
    std::memcpy(to, from, 2);
  } else if (bytes == 4) {
    std::memcpy(to, from, 4);
  } else {
    std::memcpy(to, from, bytes);
  }
}

}  // namespace

Box whole_box(const Shape& cells) {
  return {Shape(cells.size()), cells};
}

bool contains(const Box& outer, const Box& inner) {
  const std::size_t rank = outer.extent.size();
  if (inner.offset.size() != rank || inner.extent.size() != rank) return false;
  for (std::size_t d = 0; d < rank; ++d) {
    if (inner.offset[d] < outer.offset[d] || inner.extent[d] < 0) return false;
    if (inner.extent[d] > outer.extent[d] - (inner.offset[d] - outer.offset[d])) return false;
  }
  return true;
}

std::optional<Box> intersect(const Box& a, const Box& b) {
  Box shared = a;
  for (std::size_t d = 0; d < a.extent.size(); ++d) {
    shared.offset[d] = std::max(a.offset[d], b.offset[d]);
    shared.extent[d] =
        std::min(a.offset[d] + a.extent[d], b.offset[d] + b.extent[d]) - shared.offset[d];
    if (shared.extent[d] <= 0) return std::nullopt;
  }
  return shared;
}

std::string describe(const Box& box) {
  return describe(box.extent) + " at " + describe(box.offset);
}

std::uint64_t total_volume(std::span<const Box* const> boxes) {
  std::uint64_t cells = 0;
  for (const Box* box : boxes) cells += volume(box->extent);
  return cells;
}

// Sweeps along the dimension with the most distinct offsets, so that a row or column split among
// thousands of ranks takes a sort rather than a test of every pair.
std::optional<std::pair<Box, Box>> find_overlap(std::vector<const Box*> boxes) {
  if (boxes.size() < 2 || boxes.front()->offset.empty()) return std::nullopt;
  std::size_t axis = 0;
  std::ptrdiff_t most_offsets = 0;
  for (std::size_t d = 0; d < boxes.front()->offset.size(); ++d) {
    Shape offsets;
    for (const Box* box : boxes) offsets.push_back(box->offset[d]);
    std::sort(offsets.begin(), offsets.end());
    const auto distinct = std::unique(offsets.begin(), offsets.end()) - offsets.begin();
    if (distinct > most_offsets) axis = d;
    most_offsets = std::max(most_offsets, distinct);
  }
  std::sort(boxes.begin(), boxes.end(),
            [axis](const Box* a, const Box* b) { return a->offset[axis] < b->offset[axis]; });
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    const std::int64_t end = boxes[i]->offset[axis] + boxes[i]->extent[axis];
    for (std::size_t j = i + 1; j < boxes.size() && boxes[j]->offset[axis] < end; ++j) {
      if (intersect(*boxes[i], *boxes[j])) return std::pair(*boxes[i], *boxes[j]);
    }
  }
  return std::nullopt;
}

void require_disjoint(std::string_view name, std::vector<const Box*> boxes) {
  if (const auto overlap = find_overlap(std::move(boxes))) {
    fail<MismatchError>("the shards {} and {} of tensor {} overlap. Check their offsets.",
                        describe(overlap->first), describe(overlap->second), quote(name));
  }
}

void require_tiling(std::string_view name, const Shape& cells, std::span<const Box* const> boxes) {
  require_disjoint(name, {boxes.begin(), boxes.end()});
  const std::uint64_t covered = total_volume(boxes);
  if (covered != volume(cells)) {
    fail<MismatchError>(
        "the shards of tensor {} cover {} of its {} elements. Pass every shard, "
        "or a group if other ranks hold some. A worker needs neither if its stream is published "
        "with split.",
        quote(name), covered, volume(cells));
  }
}

void copy_shared_cells(const Box& from_box, const std::uint8_t* from, const Box& to_box,
                       std::uint8_t* to, std::size_t cell_bytes) {
  const std::optional<Box> shared = intersect(from_box, to_box);
  if (!shared) return;
  const StridedBox source(*shared, from_box, cell_bytes);
  const StridedBox destination(*shared, to_box, cell_bytes);
  if (source.is_contiguous()) return destination.spread(from + source.start(), to);
  if (destination.is_contiguous()) return source.gather(from, to + destination.start());
  thread_local auto& packed = make_thread_scratch<Buffer>();
  source.gather(from, room_for(packed, source.bytes()));
  destination.spread(packed.data(), to);
}

void put_box(Buffer& out, const Box& box) {
  for (std::size_t d = 0; d < box.extent.size(); ++d) {
    put_varint(out, static_cast<std::uint64_t>(box.offset[d]));
    put_varint(out, static_cast<std::uint64_t>(box.extent[d]));
  }
}

Box take_box(WireReader& reader, const Box& outer) {
  Box box = outer;
  for (std::size_t d = 0; d < box.extent.size(); ++d) {
    box.offset[d] = static_cast<std::int64_t>(reader.varint(limits::kTensorElements));
    box.extent[d] = static_cast<std::int64_t>(reader.varint(limits::kTensorElements));
  }
  if (!contains(outer, box)) reader.reject("a block lies outside its tensor");
  return box;
}

Shape row_major_strides(const Shape& extent, std::size_t cell_bytes) {
  Shape strides(extent.size());
  auto stride = static_cast<std::int64_t>(cell_bytes);
  for (std::size_t d = extent.size(); d-- > 0;) {
    strides[d] = stride;
    stride *= extent[d];
  }
  return strides;
}

StridedBox::StridedBox(const Box& box, const Box& outer, const Shape& strides,
                       std::size_t cell_bytes)
    : cell_bytes_(cell_bytes), run_bytes_(cell_bytes) {
  for (std::size_t d = box.extent.size(); d-- > 0;) {
    start_ += (box.offset[d] - outer.offset[d]) * strides[d];
    if (box.extent[d] == 1) continue;
    if (extent_.empty() && strides[d] == static_cast<std::int64_t>(run_bytes_)) {
      run_bytes_ *= static_cast<std::size_t>(box.extent[d]);
    } else {
      runs_ *= static_cast<std::size_t>(box.extent[d]);
      extent_.push_back(box.extent[d]);
      strides_.push_back(strides[d]);
    }
  }
}

StridedBox::StridedBox(const Box& box, const Box& outer, std::size_t cell_bytes)
    : StridedBox(box, outer, row_major_strides(outer.extent, cell_bytes), cell_bytes) {}

std::int64_t StridedBox::offset_of(std::size_t position) const {
  const std::size_t packed = position * cell_bytes_;
  std::int64_t offset = start_ + static_cast<std::int64_t>(packed % run_bytes_);
  auto run = static_cast<std::int64_t>(packed / run_bytes_);
  for (std::size_t d = 0; d < extent_.size(); ++d) {
    offset += run % extent_[d] * strides_[d];
    run /= extent_[d];
  }
  return offset;
}

void StridedBox::offsets_of(std::span<const std::uint32_t> positions,
                            std::vector<std::int64_t>& offsets) const {
  offsets.resize(positions.size());
  if (extent_.size() != 1) {
    std::ranges::transform(positions, offsets.begin(),
                           [&](std::uint32_t at) { return offset_of(at); });
    return;
  }
  // Multiplying by the inverse divides exactly, since a box has far fewer than 2^20 cells.
  const std::uint64_t inverse = divide_up(std::uint64_t{1} << 40, run_bytes_ / cell_bytes_);
  const std::int64_t gap = strides_[0] - static_cast<std::int64_t>(run_bytes_);
  const auto width = static_cast<std::int64_t>(cell_bytes_);
  std::ranges::transform(positions, offsets.begin(), [=, start = start_](std::uint32_t at) {
    return start + at * width + static_cast<std::int64_t>(at * inverse >> 40) * gap;
  });
}

void StridedBox::gather(const std::uint8_t* memory, std::uint8_t* packed) const {
  for_each_run([=](std::int64_t offset, std::size_t packed_offset, std::size_t bytes) {
    copy_run(packed + packed_offset, memory + offset, bytes);
  });
}

void StridedBox::spread(const std::uint8_t* packed, std::uint8_t* memory) const {
  for_each_run([=](std::int64_t offset, std::size_t packed_offset, std::size_t bytes) {
    copy_run(memory + offset, packed + packed_offset, bytes);
  });
}

}  // namespace sparsesync
