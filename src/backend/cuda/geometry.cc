#include "backend/cuda/geometry.h"

#include <algorithm>

#include "base/raw.h"
#include "tensor/box.h"
#include "tensor/dtype.h"
#include "tensor/tiles.h"

namespace sparsesync::cuda {
namespace {

Float float_of(DType dtype) {
  if (dtype == DType::kF64) return Float::kF64;
  if (dtype == DType::kF32) return Float::kF32;
  return dtype == DType::kBF16 ? Float::kBF16 : Float::kF16;
}

}  // namespace

Region::Region(const Box& box) : rank(box.extent.size()) {
  for (std::size_t d = 0; d < rank; ++d) {
    offset.at(d) = box.offset[d];
    extent.at(d) = box.extent[d];
  }
}

Box Region::box() const {
  return {Shape(offset.data(), offset.data() + rank), Shape(extent.data(), extent.data() + rank)};
}

std::uint64_t Region::cells() const {
  std::int64_t count = 1;
  for (std::size_t d = 0; d < rank; ++d) count *= extent[d];
  return static_cast<std::uint64_t>(count);
}

bool Region::contains(const Region& inner) const {
  for (std::size_t d = 0; d < rank; ++d) {
    if (inner.offset[d] < offset[d] || inner.offset[d] + inner.extent[d] > offset[d] + extent[d]) {
      return false;
    }
  }
  return true;
}

std::optional<Region> Region::shared_with(const Region& other) const {
  Region shared = *this;
  for (std::size_t d = 0; d < rank; ++d) {
    shared.offset[d] = std::max(offset[d], other.offset[d]);
    shared.extent[d] =
        std::min(offset[d] + extent[d], other.offset[d] + other.extent[d]) - shared.offset[d];
    if (shared.extent[d] <= 0) return std::nullopt;
  }
  return shared;
}

void for_each_chunk(const Shape& cells, const Box& box,
                    const std::function<void(const TileRegion&)>& visit) {
  if (volume(box.extent) == 0) return;
  const Region block(box);
  TileRegion next{.whole = Region(TileGrid(cells).tile(0))};
  const Coordinates step = next.whole.extent;
  Coordinates counts{};
  Coordinates first{};
  for (std::size_t d = 0; d < block.rank; ++d) {
    counts[d] = divide_up(cells[d], step[d]);
    first[d] = block.offset[d] / step[d];
  }
  Coordinates index = first;
  for (bool more = true; more;) {
    next.tile = 0;
    for (std::size_t d = 0; d < block.rank; ++d) {
      next.tile = next.tile * counts[d] + index[d];
      next.whole.offset[d] = index[d] * step[d];
      next.whole.extent[d] = std::min(step[d], cells[d] - next.whole.offset[d]);
    }
    next.chunk = next.whole.shared_with(block).value();
    visit(next);
    more = false;
    for (std::size_t d = block.rank; d-- > 0 && !more;) {
      more = ++index[d] * step[d] < block.offset[d] + block.extent[d];
      if (!more) index[d] = first[d];
    }
  }
}

Strided::Strided(const Residence& residence, const ShardInfo& shard, std::optional<DType> dtype)
    : block_(shard.box) {
  const TensorView& view = *residence.view;
  const auto width = static_cast<std::int64_t>(cell_bytes(view.dtype));
  for (std::size_t d = 0; d < block_.rank; ++d) strides_[d] = view.byte_strides[d] / width;
  first_cell_.address = address_of(view.data);
  first_cell_.stored_bytes = static_cast<std::uint8_t>(width);
  if (dtype.value_or(shard.dtype) == view.dtype) return;
  first_cell_.from = float_of(view.dtype);
  first_cell_.to = float_of(dtype.value_or(shard.dtype));
}

Strided::Strided(Address address, const Region& block, std::size_t cell_bytes)
    : block_(block),
      first_cell_{.address = address, .stored_bytes = static_cast<std::uint8_t>(cell_bytes)} {
  std::int64_t stride = 1;
  for (std::size_t d = block_.rank; d-- > 0; stride *= block_.extent[d]) strides_[d] = stride;
}

Strided Strided::numbering(const Shape& cells) {
  return {0, Region(whole_box(cells)), 1};
}

View Strided::view(const Region& region) const {
  View view = first_cell_;
  view.cells = static_cast<std::uint32_t>(region.cells());
  view.run = 1;
  for (std::size_t d = region.rank; d-- > 0;) {
    view.address += (region.offset[d] - block_.offset[d]) * strides_[d] * view.stored_bytes;
    const auto extent = static_cast<std::uint32_t>(region.extent[d]);
    if (extent == 1) continue;
    if (view.dimensions == 0 && strides_[d] == view.run) {
      view.run *= extent;
      continue;
    }
    // The outermost extent is implied.
    if (view.dimensions < view.extents.size()) view.extents[view.dimensions] = extent;
    view.strides[view.dimensions++] = strides_[d];
  }
  return view;
}

View packed_like(const View& view, Address address) {
  return {address, view.cells, view.cells, static_cast<std::uint8_t>(view.cell_bytes())};
}

}  // namespace sparsesync::cuda
