#include "tensor/arrays.h"

#include "base/fail.h"
#include "tensor/aliasing.h"
#include "tensor/box.h"
#include "tensor/dtype.h"
#include "tensor/patch.h"

namespace sparsesync {
namespace {

// Converts the last coordinate between elements and the bytes of a packed dtype.
Shape rescale_last(const Shard& shard, Shape shape, int multiplier, int divisor) {
  if (element_bits(shard.view.dtype) >= 8) return shape;
  if (shape.empty() || shape.back() * multiplier % divisor != 0) {
    fail<MismatchError>("a shard of tensor {} splits a packed {} element. Align it to whole bytes.",
                        quote(shard.name), dtype_name(shard.view.dtype));
  }
  shape.back() = shape.back() * multiplier / divisor;
  return shape;
}

ShardInfo describe_shard(const Shard& shard) {
  const TensorView& view = shard.view;
  const int bits = element_bits(view.dtype);
  require_valid_tensor(shard.name, DType::kU8, view.shape);
  ShardInfo info{shard.name, view.dtype};
  info.shape = shard.shape ? *shard.shape : rescale_last(shard, view.shape, 8, bits);
  require_valid_tensor(info.name, info.dtype, info.shape);
  info.box = whole_box(view.shape);
  if (!shard.offset.empty()) info.box.offset = rescale_last(shard, shard.offset, bits, 8);
  info.writable = view.writable;
  if (!contains(whole_box(cell_shape(info.dtype, info.shape)), info.box)) {
    fail<MismatchError>("the shard {} does not fit in tensor {}, which is {}. Check its offset.",
                        describe(info.box), quote(info.name), describe(info.dtype, info.shape));
  }
  if (!view.byte_strides.empty() && view.byte_strides.size() != view.shape.size()) {
    fail<std::invalid_argument>("tensor {} needs one stride for each dimension", quote(info.name));
  }
  if (view.data == nullptr && volume(view.shape) != 0) {
    fail<std::invalid_argument>("tensor {} has no memory", quote(info.name));
  }
  return info;
}

std::uint8_t* memory_of(const TensorView& view) {
  return static_cast<std::uint8_t*>(view.data);
}

}  // namespace

Arrays::Arrays(std::vector<Shard> shards) {
  shards_.reserve(shards.size());
  views_.reserve(shards.size());
  for (Shard& shard : shards) {
    shards_.push_back(describe_shard(shard));
    TensorView& view = views_.emplace_back(std::move(shard.view));
    if (view.byte_strides.empty()) {
      view.byte_strides = row_major_strides(view.shape, cell_bytes(view.dtype));
    }
    row_major_cells_.push_back(
        locate(views_.size() - 1, shards_.back().box).is_contiguous() ? volume(view.shape) : 0);
  }
  find_shared_memory(views_, shards_);
}

void Arrays::add(ShardInfo info, void* row_major_data) {
  views_.push_back({row_major_data, info.dtype, info.box.extent,
                    row_major_strides(info.box.extent, cell_bytes(info.dtype))});
  row_major_cells_.push_back(volume(info.box.extent));
  shards_.push_back(std::move(info));
}

StridedBox Arrays::locate(std::size_t shard, const Box& box) const {
  return {box, shards_[shard].box, views_[shard].byte_strides, cell_bytes(views_[shard].dtype)};
}

Bytes Arrays::read(std::size_t shard, const Box& box, Buffer& scratch) const {
  const StridedBox where = locate(shard, box);
  const std::uint8_t* memory = memory_of(views_[shard]);
  if (where.is_contiguous()) return {memory + where.start(), where.bytes()};
  where.gather(memory, room_for(scratch, where.bytes()));
  return {scratch.data(), where.bytes()};
}

std::uint64_t Arrays::write(std::span<const BlockPatch> patches, Direction direction) {
  std::uint64_t foreign = 0;
  for (const BlockPatch& patch : patches) {
    const TensorView& view = views_[patch.shard];
    const std::size_t width = cell_bytes(view.dtype);
    // Locating a box costs more than patching a small tensor.
    foreign +=
        volume(patch.box.extent) == row_major_cells_[patch.shard]
            ? write_patch(patch, direction, width, memory_of(view))
            : write_patch(patch, direction, width, locate(patch.shard, patch.box), memory_of(view));
  }
  return foreign;
}

void Arrays::overwrite(std::size_t shard, const Box& box, Bytes cells) {
  locate(shard, box).spread(cells.data(), memory_of(views_[shard]));
}

std::shared_ptr<Target> open_arrays(std::vector<Shard> shards) {
  return std::make_shared<Arrays>(std::move(shards));
}

}  // namespace sparsesync
