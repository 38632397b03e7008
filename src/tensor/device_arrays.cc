#include "tensor/device_arrays.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>

#include "base/fail.h"
#include "base/raw.h"
#include "tensor/box.h"
#include "tensor/dtype.h"
#include "tensor/schema.h"
#include "tensor/span.h"

namespace sparsesync {
namespace {

std::size_t cells_in(const BlockPatch& patch) {
  return patch.positions.empty() ? volume(patch.box.extent) : patch.positions.size();
}

// Indices for `count` of a patch's cells, starting at its `first`, from the view's own first cell.
void put_indices(const BlockPatch& patch, const StridedBox& where, std::size_t cell_bytes,
                 std::int64_t view_index, std::size_t first, std::size_t count, std::uint8_t* out) {
  const auto width = static_cast<std::int64_t>(cell_bytes);
  const std::int64_t start = view_index + where.start() / width;
  const std::uint32_t* positions = patch.positions.empty() ? nullptr : &patch.positions[first];
  const bool is_contiguous = where.is_contiguous();
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t position = positions != nullptr ? positions[i] : first + i;
    store(out, i,
          is_contiguous ? start + static_cast<std::int64_t>(position)
                        : view_index + where.offset_of(position) / width);
  }
}

}  // namespace

DeviceArrays::DeviceArrays(std::vector<Shard> shards, std::vector<int> devices, Mover& mover)
    : arrays_(std::move(shards)),
      devices_(std::move(devices)),
      mover_(mover),
      starts_(devices_.size()) {
  forget_what_was_read();
  const std::vector<ShardInfo>& all = arrays_.shards();
  std::vector<std::tuple<std::string, Shape, std::size_t>> sorted;
  for (std::size_t shard = 0; shard < all.size(); ++shard) {
    if (devices_[shard] == kHost) continue;
    sorted.emplace_back(checkpoint_name(all[shard].name), all[shard].box.offset, shard);
  }
  std::sort(sorted.begin(), sorted.end());
  std::uint64_t end = 0;
  for (const auto& entry : sorted) {
    const std::size_t shard = order_.emplace_back(std::get<2>(entry));
    starts_[shard] = end;
    end += bytes_in({&all[shard], 1});
  }
}

void DeviceArrays::forget_what_was_read() {
  const std::lock_guard lock(mutex_);
  pages_.fill(kNoPage);
}

Bytes DeviceArrays::read(std::size_t shard, const Box& box, Buffer& scratch) const {
  if (devices_[shard] == kHost) return arrays_.read(shard, box, scratch);
  const Span span(shards()[shard], starts_[shard], box);
  const std::span<std::uint8_t> out(room_for(scratch, span.cells.bytes()), span.cells.bytes());
  if (span.cells.is_contiguous()) {
    copy_out(span.offset, out);
  } else {
    Buffer around(span.bytes);
    copy_out(span.offset, around);
    span.cells.gather(around.data(), out.data());
  }
  return out;
}

void DeviceArrays::copy_out(std::uint64_t offset, std::span<std::uint8_t> out) const {
  while (!out.empty()) {
    const std::uint64_t page = offset / Mover::kBucketBytes;
    std::shared_lock lock(mutex_);
    const auto bucket =
        static_cast<std::size_t>(std::find(pages_.begin(), pages_.end(), page) - pages_.begin());
    if (bucket == pages_.size()) {
      lock.unlock();
      load(page);
      continue;
    }
    const std::size_t first = offset % Mover::kBucketBytes;
    const std::size_t bytes = std::min(out.size(), Mover::kBucketBytes - first);
    std::memcpy(out.data(), buckets_[bucket] + first, bytes);
    out = out.subspan(bytes);
    offset += bytes;
  }
}

void DeviceArrays::load(std::uint64_t page) const {
  const std::lock_guard lock(mutex_);
  if (std::find(pages_.begin(), pages_.end(), page) != pages_.end()) return;
  const std::uint64_t first = page * Mover::kBucketBytes;
  const std::uint64_t end = first + Mover::kBucketBytes;
  std::vector<Mover::Range> ranges;
  auto shard = std::prev(std::partition_point(
      order_.begin(), order_.end(), [&](std::size_t one) { return starts_[one] <= first; }));
  for (; shard != order_.end() && starts_[*shard] < end; ++shard) {
    const std::uint64_t start = starts_[*shard];
    const std::uint64_t from = std::max(first, start);
    const std::uint64_t to = std::min(end, start + bytes_in({&shards()[*shard], 1}));
    if (from < to) ranges.push_back({*shard, from - start, to - from});
  }
  const std::size_t bucket = loads_++ % Mover::kBuckets;
  pages_[bucket] = kNoPage;
  buckets_[bucket] = mover_.bucket(bucket);
  mover_.gather(ranges, bucket);
  pages_[bucket] = page;
}

std::uint64_t DeviceArrays::write(std::span<const BlockPatch> patches, Direction direction) {
  if (is_all_on_host()) return arrays_.write(patches, direction);
  forget_what_was_read();
  std::uint64_t foreign = 0;
  std::map<std::pair<int, std::size_t>, std::vector<const BlockPatch*>> by_device_and_width;
  for (const BlockPatch& patch : patches) {
    if (devices_[patch.shard] == kHost) {
      foreign += arrays_.write({&patch, 1}, direction);
    } else {
      by_device_and_width[{devices_[patch.shard], cell_bytes(shards()[patch.shard].dtype)}]
          .push_back(&patch);
    }
  }
  for (const auto& entry : by_device_and_width) foreign += scatter(entry.second, direction);
  return foreign;
}

// One array that spans all the tensors takes the cells of any number of them in a single launch.
std::uint64_t DeviceArrays::scatter(std::span<const BlockPatch* const> patches,
                                    Direction direction) {
  const std::size_t width = cell_bytes(shards()[patches[0]->shard].dtype);
  const auto address_of = [&](const BlockPatch& patch) {
    return reinterpret_cast<std::uintptr_t>(arrays_.view(patch.shard).data);
  };
  Mover::Scatter job{.shard = patches[0]->shard, .origin = UINTPTR_MAX, .cell_bytes = width};
  std::uintptr_t last = 0;
  std::uint64_t left = 0;
  for (const BlockPatch* patch : patches) {
    if (address_of(*patch) % width != 0) {
      fail<UnsupportedError>("tensor {} is not aligned on its device. Pass an aligned copy.",
                             quote(shards()[patch->shard].name));
    }
    const std::int64_t reach =
        arrays_.locate(patch->shard, patch->box).offset_of(volume(patch->box.extent) - 1);
    job.origin = std::min(job.origin, address_of(*patch));
    last = std::max(last, address_of(*patch) + static_cast<std::uintptr_t>(reach));
    left += cells_in(*patch);
  }
  job.span = (last - job.origin) / width + 1;

  std::uint64_t foreign = 0;
  std::size_t done = 0;  // Of the first patch that is left.
  for (std::uint8_t* indices = mover_.bucket(0); left > 0; left -= job.count) {
    job.count =
        std::min<std::uint64_t>(left, Mover::kBucketBytes / (sizeof(std::int64_t) + 2 * width));
    std::uint8_t* old_bits = indices + job.count * sizeof(std::int64_t);
    std::uint8_t* new_bits = old_bits + job.count * width;
    if (direction == Direction::kBackward) std::swap(old_bits, new_bits);
    for (std::size_t filled = 0; filled < job.count;) {
      const BlockPatch& patch = *patches.front();
      const std::size_t count = std::min(cells_in(patch) - done, job.count - filled);
      put_indices(patch, arrays_.locate(patch.shard, patch.box), width,
                  static_cast<std::int64_t>((address_of(patch) - job.origin) / width), done, count,
                  indices + filled * sizeof(std::int64_t));
      std::memcpy(old_bits + filled * width, &patch.old_bits[done * width], count * width);
      std::memcpy(new_bits + filled * width, &patch.new_bits[done * width], count * width);
      filled += count;
      done = (done + count) % cells_in(patch);
      if (done == 0) patches = patches.subspan(1);
    }
    foreign += mover_.scatter(job, 0);
  }
  return foreign;
}

}  // namespace sparsesync
