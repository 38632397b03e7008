#include "tensor/moved_cells.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>

#include "base/bus_meter.h"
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

MovedCells::MovedCells(const Arrays& arrays, std::vector<int> devices, DeviceCopier& copier)
    : arrays_(arrays), devices_(std::move(devices)), copier_(copier), starts_(devices_.size()) {
  forget_what_was_read();
  const std::vector<ShardInfo>& all = arrays_.shards();
  std::vector<std::tuple<std::string, Shape, std::size_t>> sorted;
  for (std::size_t shard = 0; shard < all.size(); ++shard) {
    if (devices_[shard] == kNotMoved) continue;
    widest_cell_ = std::max(widest_cell_, cell_bytes(all[shard].dtype));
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

void MovedCells::forget_what_was_read() {
  const std::lock_guard lock(mutex_);
  pages_.fill(kNoPage);
}

Bytes MovedCells::read(std::size_t shard, const Box& box, Buffer& scratch) const {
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

void MovedCells::copy_out(std::uint64_t offset, std::span<std::uint8_t> out) const {
  while (!out.empty()) {
    const std::uint64_t page = offset / DeviceCopier::kBufferBytes;
    std::shared_lock lock(mutex_);
    const auto buffer =
        static_cast<std::size_t>(std::find(pages_.begin(), pages_.end(), page) - pages_.begin());
    if (buffer == pages_.size()) {
      lock.unlock();
      load(page);
      continue;
    }
    const std::size_t first = offset % DeviceCopier::kBufferBytes;
    const std::size_t bytes = std::min(out.size(), DeviceCopier::kBufferBytes - first);
    std::memcpy(out.data(), buffers_[buffer] + first, bytes);
    out = out.subspan(bytes);
    offset += bytes;
  }
}

void MovedCells::load(std::uint64_t page) const {
  const std::lock_guard lock(mutex_);
  if (std::find(pages_.begin(), pages_.end(), page) != pages_.end()) return;
  const std::uint64_t first = page * DeviceCopier::kBufferBytes;
  const std::uint64_t end = first + DeviceCopier::kBufferBytes;
  std::vector<DeviceCopier::Range> ranges;
  auto shard = std::prev(std::partition_point(
      order_.begin(), order_.end(), [&](std::size_t one) { return starts_[one] <= first; }));
  for (; shard != order_.end() && starts_[*shard] < end; ++shard) {
    const std::uint64_t start = starts_[*shard];
    const std::uint64_t from = std::max(first, start);
    const std::uint64_t to = std::min(end, start + bytes_in({&shards()[*shard], 1}));
    if (from < to) ranges.push_back({*shard, from - start, to - from});
  }
  // Threads read a window's pages in any order, so the farthest page goes, and not the oldest.
  const auto distance = [&](std::uint64_t other) {
    return other == kNoPage ? kNoPage : other < page ? 2 * (page - other) + 1 : 2 * (other - page);
  };
  const auto buffer =
      static_cast<std::size_t>(std::ranges::max_element(pages_, {}, distance) - pages_.begin());
  pages_[buffer] = kNoPage;
  buffers_[buffer] = copier_.buffer(buffer);
  copier_.gather(ranges, buffer);
  for (const DeviceCopier::Range& range : ranges) BusMeter::count(range.bytes);
  pages_[buffer] = page;
}

std::uint64_t MovedCells::write(std::span<const BlockPatch* const> patches, Direction direction) {
  forget_what_was_read();
  copier_.drain();
  std::map<std::tuple<bool, int, std::size_t>, std::vector<const BlockPatch*>> alike;
  for (const BlockPatch* patch : patches) {
    const bool is_run =
        patch->positions.empty() && arrays_.locate(patch->shard, patch->box).is_contiguous();
    alike[{is_run, devices_[patch->shard], cell_bytes(shards()[patch->shard].dtype)}].push_back(
        patch);
  }
  std::uint64_t foreign = 0;
  for (const auto& [kind, some] : alike) {
    foreign +=
        std::get<bool>(kind) ? scatter_runs(some, direction) : scatter_cells(some, direction);
  }
  return foreign;
}

// One array that spans all the tensors takes the cells of any number of them in a single launch.
DeviceCopier::Scatter MovedCells::plan_scatter(std::span<const BlockPatch* const> patches) const {
  const std::size_t width = cell_bytes(shards()[patches[0]->shard].dtype);
  const auto address_of = [&](const BlockPatch& patch) {
    return reinterpret_cast<std::uintptr_t>(arrays_.view(patch.shard).data);
  };
  DeviceCopier::Scatter job{.shard = patches[0]->shard, .origin = UINTPTR_MAX, .cell_bytes = width};
  std::uintptr_t last = 0;
  for (const BlockPatch* patch : patches) {
    if (address_of(*patch) % width != 0) {
      fail<UnsupportedError>("tensor {} is not aligned on its device. Pass an aligned copy.",
                             quote(shards()[patch->shard].name));
    }
    const std::int64_t reach =
        arrays_.locate(patch->shard, patch->box).offset_of(volume(patch->box.extent) - 1);
    job.origin = std::min(job.origin, address_of(*patch));
    last = std::max(last, address_of(*patch) + static_cast<std::uintptr_t>(reach));
  }
  job.span = (last - job.origin) / width + 1;
  return job;
}

std::int64_t MovedCells::index_of(const DeviceCopier::Scatter& job, std::size_t shard) const {
  const auto address = reinterpret_cast<std::uintptr_t>(arrays_.view(shard).data);
  return static_cast<std::int64_t>((address - job.origin) / job.cell_bytes);
}

std::uint64_t MovedCells::scatter_runs(std::span<const BlockPatch* const> patches,
                                       Direction direction) {
  constexpr std::size_t kRunBytes = 2 * sizeof(std::int64_t);
  DeviceCopier::Scatter job = plan_scatter(patches);
  const auto width = static_cast<std::int64_t>(job.cell_bytes);
  std::uint64_t foreign = 0;
  for (std::uint8_t* runs = copier_.buffer(0); !patches.empty();
       patches = patches.subspan(job.runs)) {
    std::size_t bytes = 0;
    for (job.runs = 0; job.runs < patches.size(); ++job.runs) {
      const std::size_t more = bytes + patches[job.runs]->old_bits.size();
      if ((job.runs + 1) * kRunBytes + 2 * more > DeviceCopier::kBufferBytes) break;
      bytes = more;
    }
    job.count = bytes / job.cell_bytes;
    std::uint8_t* old_bits = runs + job.runs * kRunBytes;
    std::uint8_t* new_bits = old_bits + bytes;
    if (direction == Direction::kBackward) std::swap(old_bits, new_bits);
    for (std::size_t run = 0; run < job.runs; ++run) {
      const BlockPatch& patch = *patches[run];
      store(runs, 2 * run,
            index_of(job, patch.shard) + arrays_.locate(patch.shard, patch.box).start() / width);
      store<std::uint64_t>(runs, 2 * run + 1, cells_in(patch));
      old_bits = std::ranges::copy(patch.old_bits, old_bits).out;
      new_bits = std::ranges::copy(patch.new_bits, new_bits).out;
    }
    BusMeter::count(job.runs * kRunBytes + 2 * bytes);
    foreign += copier_.scatter(job, 0);
  }
  return foreign;
}

std::uint64_t MovedCells::scatter_cells(std::span<const BlockPatch* const> patches,
                                        Direction direction) {
  DeviceCopier::Scatter job = plan_scatter(patches);
  const std::size_t width = job.cell_bytes;
  std::uint64_t left = 0;
  for (const BlockPatch* patch : patches) left += cells_in(*patch);
  std::uint64_t foreign = 0;
  std::size_t done = 0;  // Of the first patch that is left.
  for (std::uint8_t* indices = copier_.buffer(0); left > 0; left -= job.count) {
    job.count = std::min<std::uint64_t>(
        left, DeviceCopier::kBufferBytes / (sizeof(std::int64_t) + 2 * width));
    std::uint8_t* old_bits = indices + job.count * sizeof(std::int64_t);
    std::uint8_t* new_bits = old_bits + job.count * width;
    if (direction == Direction::kBackward) std::swap(old_bits, new_bits);
    for (std::size_t filled = 0; filled < job.count;) {
      const BlockPatch& patch = *patches.front();
      const std::size_t count = std::min(cells_in(patch) - done, job.count - filled);
      put_indices(patch, arrays_.locate(patch.shard, patch.box), width, index_of(job, patch.shard),
                  done, count, indices + filled * sizeof(std::int64_t));
      std::memcpy(old_bits + filled * width, &patch.old_bits[done * width], count * width);
      std::memcpy(new_bits + filled * width, &patch.new_bits[done * width], count * width);
      filled += count;
      done = (done + count) % cells_in(patch);
      if (done == 0) patches = patches.subspan(1);
    }
    BusMeter::count(job.count * (sizeof(std::int64_t) + 2 * width));
    foreign += copier_.scatter(job, 0);
  }
  return foreign;
}

}  // namespace sparsesync
