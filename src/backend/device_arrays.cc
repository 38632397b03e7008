#include "backend/device_arrays.h"

#include <algorithm>
#include <map>

#include "backend/choice.h"
#include "backend/cuda/open_device.h"
#include "backend/cuda/transfers.h"
#include "base/fail.h"
#include "base/raw.h"
#include "tensor/dtype.h"

namespace sparsesync {

DeviceArrays::DeviceArrays(std::vector<Shard> shards, std::vector<Placement> placements,
                           DeviceCopier* copier)
    : arrays_(std::move(shards)), placements_(std::move(placements)) {
  std::vector<int> numbers;
  numbers.reserve(placements_.size());
  for (const Placement& placement : placements_) numbers.push_back(placement.moved_from);
  if (std::ranges::all_of(numbers, [](int one) { return one == MovedCells::kNotMoved; })) return;
  moved_ = std::make_unique<MovedCells>(arrays_, std::move(numbers), *copier);
}

bool DeviceArrays::suits_kernels(const TensorView& view) {
  const auto is_aligned = [width = static_cast<std::int64_t>(cell_bytes(view.dtype))](
                              std::int64_t bytes) { return bytes % width == 0; };
  return view.shape.size() <= cuda::kMostDimensions &&
         is_aligned(reinterpret_cast<std::intptr_t>(view.data)) &&
         std::ranges::all_of(view.byte_strides, is_aligned);
}

void DeviceArrays::add(ShardInfo info, void* data, cuda::Device* device) {
  arrays_.add(std::move(info), data);
  placements_.push_back({device});
}

void DeviceArrays::relocate(std::size_t shard, void* data, cuda::Device* device) {
  arrays_.relocate(shard, data);
  placements_[shard] = {device};
}

Residence DeviceArrays::locate(std::size_t shard) const {
  return {placements_[shard].device, &arrays_.view(shard), placements_[shard].stream};
}

std::optional<Residence> DeviceArrays::residence(std::size_t shard) const {
  if (is_hidden_ || placements_[shard].device == nullptr) return std::nullopt;
  return locate(shard);
}

std::uint64_t DeviceArrays::window_cells() const {
  return moved_ ? moved_->window_cells() : UINT64_MAX;
}

void DeviceArrays::forget_what_was_read() {
  if (moved_) moved_->forget_what_was_read();
}

Bytes DeviceArrays::read(std::size_t shard, const Box& box, Buffer& scratch) const {
  const Placement& placement = placements_[shard];
  if (placement.moved_from != MovedCells::kNotMoved) return moved_->read(shard, box, scratch);
  if (placement.device == nullptr) return arrays_.read(shard, box, scratch);
  cuda::Queue queue(*placement.device);
  queue.follow(placement.stream);
  const cuda::View view = cuda::Strided(locate(shard), shards()[shard]).view(cuda::Region(box));
  const Bytes cells = cuda::download_cells(queue, {&view, 1})[0];
  std::ranges::copy(cells, room_for(scratch, cells.size()));
  return {scratch.data(), cells.size()};
}

void DeviceArrays::overwrite(std::size_t shard, const Box& box, Bytes cells) {
  if (placements_[shard].device == nullptr) return arrays_.overwrite(shard, box, cells);
  cuda::Queue queue(*placements_[shard].device);
  const cuda::View to = cuda::Strided(locate(shard), shards()[shard]).view(cuda::Region(box));
  const cuda::CopyTask task{cuda::packed_like(to, queue.upload(cells)), to};
  queue.run(cuda::Kernel::kCopy, std::span(&task, 1));
  queue.wait();
}

std::uint64_t DeviceArrays::write(std::span<const BlockPatch> patches, Direction direction) {
  const auto is_on_host = [&](const BlockPatch& patch) { return can_overwrite(patch.shard); };
  if (std::ranges::all_of(patches, is_on_host)) return arrays_.write(patches, direction);
  std::uint64_t foreign = 0;
  std::vector<const BlockPatch*> moved;
  std::map<cuda::Device*, std::vector<const BlockPatch*>> resident;
  for (const BlockPatch& patch : patches) {
    const Placement& placement = placements_[patch.shard];
    if (placement.moved_from != MovedCells::kNotMoved) {
      moved.push_back(&patch);
    } else if (placement.device != nullptr) {
      resident[placement.device].push_back(&patch);
    } else {
      foreign += arrays_.write({&patch, 1}, direction);
    }
  }
  if (!moved.empty()) foreign += moved_->write(moved, direction);
  for (const auto& [device, some] : resident) foreign += write_on(*device, some, direction);
  return foreign;
}

std::uint64_t DeviceArrays::write_on(cuda::Device& device,
                                     std::span<const BlockPatch* const> patches,
                                     Direction direction) const {
  cuda::Queue queue(device);
  std::uint64_t foreign = 0;
  std::vector<cuda::WriteTask> tasks;
  for (std::size_t i = 0; i < patches.size(); ++i) {
    const BlockPatch& patch = *patches[i];
    const ShardInfo& shard = shards()[patch.shard];
    if (placements_[patch.shard].stream) queue.follow_all_streams();
    tasks.push_back({cuda::Strided(locate(patch.shard), shard).view(cuda::Region(patch.box)),
                     cuda::upload_changes(queue, patch, cell_bytes(shard.dtype))});
    // Shards that share memory go one after the other.
    const bool is_last =
        i + 1 == patches.size() || (shard.overlaps && patches[i + 1]->shard != patch.shard);
    if (!is_last && queue.workspace_bytes() < cuda::kTransferBytes) continue;
    foreign += cuda::write_changes(queue, tasks, cuda::mode_of(direction));
    tasks.clear();
    queue.rewind({});
  }
  return foreign;
}

std::shared_ptr<Target> open_device_arrays(std::vector<DeviceShard> shards) {
  std::vector<Shard> plain;
  std::vector<Placement> placements;
  for (DeviceShard& shard : shards) {
    Placement& placement = placements.emplace_back();
    plain.push_back(std::move(shard.shard));
    if (!shard.device) continue;
    if (!DeviceArrays::suits_kernels(plain.back().view)) {
      fail<UnsupportedError>(
          "tensor {} is on a device, where it must be aligned to its dtype and have at most {} "
          "dimensions. Pass it in host memory.",
          quote(plain.back().name), cuda::kMostDimensions);
    }
    placement = {&cuda::open_device(*shard.device), shard.stream};
  }
  auto arrays = std::make_shared<DeviceArrays>(std::move(plain), std::move(placements), nullptr);
  if (backend_choice() == BackendChoice::kHost) arrays->hide_residence();
  return arrays;
}

}  // namespace sparsesync
