#include "backend/cuda/patch_table.h"

#include <algorithm>

#include "backend/cuda/transfers.h"

namespace sparsesync::cuda {

void PatchTable::add(DevicePatch patch) {
  tasks_.reset();
  patches_.push_back(std::move(patch));
}

bool PatchTable::is_laid_out(const Device& device, const Source& target) const {
  return tasks_ && std::ranges::all_of(destinations_, [&](const Destination& then) {
           const std::optional<Residence> now = residence_of(target, then.shard);
           return now && now->device == &device && now->view->data == then.data &&
                  now->view->byte_strides == then.byte_strides;
         });
}

void PatchTable::lay_out(Device& device, const Source& target, std::vector<BlockPatch>& on_host) {
  if (is_laid_out(device, target)) return;
  tasks_.reset();
  destinations_.clear();
  std::vector<WriteTask> tasks;
  tasks.reserve(patches_.size());
  std::optional<Strided> cells;
  std::vector<BlockPatch> left;
  for (const DevicePatch& patch : patches_) {
    if (destinations_.empty() || destinations_.back().shard != patch.shard) {
      const std::optional<Residence> residence = residence_of(target, patch.shard);
      if (!residence || residence->device != &device) {
        left.push_back(download_patch(patch));
        continue;
      }
      cells.emplace(*residence, target.shards()[patch.shard]);
      destinations_.push_back({patch.shard, residence->view->data, residence->view->byte_strides});
      is_callers_memory_ = is_callers_memory_ || residence->stream.has_value();
    }
    tasks.push_back({cells->view(patch.region), patch.changes});
  }
  if (!left.empty()) {
    std::ranges::move(left, std::back_inserter(on_host));
    std::erase_if(patches_, [&](const DevicePatch& patch) {
      return device_of(target, patch.shard) != &device;
    });
  }
  const Bytes bytes(reinterpret_cast<const std::uint8_t*>(tasks.data()),
                    tasks.size() * sizeof(WriteTask));
  Queue queue(device);
  std::shared_ptr<const Memory> memory = queue.allocate(bytes.size());
  queue.copy_in(memory->address, bytes);
  queue.wait();
  tasks_ = std::move(memory);
}

const std::uint32_t* PatchTable::start_write(Queue& queue, Direction direction) const {
  // An engine's queued kernels, on any stream, still read the old weights.
  if (is_callers_memory_) queue.follow_all_streams();
  return start_writing(queue, tasks_->address, patches_.size(), mode_of(direction));
}

}  // namespace sparsesync::cuda
