#include "tensor/patch.h"

#include <cstring>

#include "base/bounds.h"
#include "base/thread_scratch.h"
#include "tensor/dtype.h"
#include "tensor/tiles.h"

namespace sparsesync {
namespace {

// Nearly every write misses the cache, so the pause depends on how many misses are in flight.
constexpr std::size_t kPrefetchDistance = 48;

template <typename Cell>
std::uint64_t replace_cell(std::uint8_t* cell, Cell from, Cell to) {
  const auto found = load<Cell>(cell);
  if (found != from) return found != to ? 1 : 0;
  store(cell, 0, to);
  return 0;
}

template <typename Cell, typename Locate>
std::uint64_t replace_cells(std::size_t count, const std::uint8_t* from, const std::uint8_t* to,
                            Locate locate) {
  std::uint64_t foreign = 0;
  for (std::size_t i = 0; i < std::min(count, kPrefetchDistance); ++i) {
    __builtin_prefetch(locate(i), 1);
  }
  for (std::size_t i = 0; i < count; ++i) {
    if (i + kPrefetchDistance < count) __builtin_prefetch(locate(i + kPrefetchDistance), 1);
    foreign += replace_cell(locate(i), load<Cell>(from, i), load<Cell>(to, i));
  }
  return foreign;
}

template <typename Cell>
std::uint64_t replace_run(std::uint8_t* run, std::size_t bytes, const std::uint8_t* from,
                          const std::uint8_t* to) {
  if (bytes > sizeof(Cell) && std::memcmp(run, from, bytes) == 0) {
    std::memcpy(run, to, bytes);
    return 0;
  }
  std::uint64_t foreign = 0;
  for (std::size_t at = 0; at < bytes; at += sizeof(Cell)) {
    foreign += replace_cell(run + at, load<Cell>(from + at), load<Cell>(to + at));
  }
  return foreign;
}

const std::uint8_t* bits_before(const BlockPatch& patch, Direction direction) {
  return (direction == Direction::kForward ? patch.old_bits : patch.new_bits).data();
}

const std::uint8_t* bits_after(const BlockPatch& patch, Direction direction) {
  return (direction == Direction::kForward ? patch.new_bits : patch.old_bits).data();
}

}  // namespace

std::uint64_t write_patch(const BlockPatch& patch, Direction direction, std::size_t cell_bytes,
                          const StridedBox& where, std::uint8_t* memory) {
  if (where.is_contiguous())
    return write_patch(patch, direction, cell_bytes, memory + where.start());
  const std::uint8_t* from = bits_before(patch, direction);
  const std::uint8_t* to = bits_after(patch, direction);
  return with_cell_type(cell_bytes, [&]<typename Cell>(Cell) {
    std::uint64_t foreign = 0;
    if (patch.positions.empty()) {
      where.for_each_run([&](std::int64_t offset, std::size_t packed, std::size_t bytes) {
        foreign += replace_run<Cell>(memory + offset, bytes, from + packed, to + packed);
      });
      return foreign;
    }
    thread_local auto& offsets = make_thread_scratch<std::vector<std::int64_t>>();
    where.offsets_of(patch.positions, offsets);
    return replace_cells<Cell>(
        offsets.size(), from, to,
        [memory, at = offsets.data()](std::size_t i) { return memory + at[i]; });
  });
}

std::uint64_t write_patch(const BlockPatch& patch, Direction direction, std::size_t cell_bytes,
                          std::uint8_t* first) {
  const std::uint8_t* from = bits_before(patch, direction);
  const std::uint8_t* to = bits_after(patch, direction);
  const std::uint32_t* positions = patch.positions.data();
  return with_cell_type(cell_bytes, [&]<typename Cell>(Cell) {
    if (patch.positions.empty()) return replace_run<Cell>(first, patch.new_bits.size(), from, to);
    return replace_cells<Cell>(patch.positions.size(), from, to,
                               [=](std::size_t i) { return first + positions[i] * sizeof(Cell); });
  });
}

std::uint64_t memory_bytes(const BlockPatch& patch) {
  return sizeof(patch) + 2 * patch.box.extent.size() * sizeof(std::int64_t) +
         patch.positions.capacity() * sizeof(std::uint32_t) + patch.old_bits.capacity() +
         patch.new_bits.capacity();
}

void PatchWriter::add(std::vector<BlockPatch> patches) {
  if (target_.allows_concurrent_writes()) {
    foreign_ += target_.write(patches, Direction::kForward);
    return;
  }
  for (BlockPatch& patch : patches) {
    waiting_bytes_ += memory_bytes(patch);
    waiting_.push_back(std::move(patch));
  }
  if (waiting_bytes_ >= 16 * limits::kMiB) finish();
}

std::uint64_t PatchWriter::finish() {
  if (!waiting_.empty()) foreign_ += target_.write(waiting_, Direction::kForward);
  waiting_.clear();
  waiting_bytes_ = 0;
  return foreign_;
}

void put_patch(Buffer& out, const BlockPatch& patch) {
  put_varint(out, patch.shard);
  put_box(out, patch.box);
  put_varint(out, patch.positions.size());
  put_bytes(out, {reinterpret_cast<const std::uint8_t*>(patch.positions.data()),
                  patch.positions.size() * sizeof(std::uint32_t)});
  put_bytes(out, patch.old_bits);
  put_bytes(out, patch.new_bits);
}

BlockPatch take_patch(WireReader& reader, const std::vector<ShardInfo>& shards) {
  BlockPatch patch;
  patch.shard = reader.varint();
  if (patch.shard >= shards.size()) reader.reject("a patch names an unknown tensor");
  const ShardInfo& shard = shards[patch.shard];
  patch.box = take_box(reader, shard.box);
  const std::uint64_t cells = volume(patch.box.extent);
  const TileGrid grid(cell_shape(shard.dtype, shard.shape));
  if (cells == 0 || !contains(grid.tile(grid.tile_at(patch.box.offset)), patch.box)) {
    reader.reject("a patch is not within one tile");
  }
  patch.positions.resize(reader.count(sizeof(std::uint32_t)));
  for (std::uint32_t& position : patch.positions) {
    position = reader.fixed<std::uint32_t>();
    if (position >= cells) reader.reject("a position is out of range");
  }
  const std::uint64_t count = patch.positions.empty() ? cells : patch.positions.size();
  put_bytes(patch.old_bits, reader.bytes(count * cell_bytes(shard.dtype)));
  put_bytes(patch.new_bits, reader.bytes(count * cell_bytes(shard.dtype)));
  return patch;
}

}  // namespace sparsesync
