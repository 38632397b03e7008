#pragma once

#include <vector>

#include "backend/cuda/device_patch.h"

namespace sparsesync::cuda {

class Queue;

// The chunks of a patch that one device holds, and the tasks that write them in one launch.
class PatchTable {
 public:
  void add(DevicePatch patch);
  [[nodiscard]] const std::vector<DevicePatch>& patches() const { return patches_; }

  // Puts the tasks on the device, unless they are there and the target has not moved. The chunks of
  // shards that have left the device go to `on_host`.
  void lay_out(Device& device, const Source& target, std::vector<BlockPatch>& on_host);
  // As start_writing.
  const std::uint32_t* start_write(Queue& queue, Direction direction) const;

 private:
  // A shard's memory, as the tasks have it.
  struct Destination {
    std::size_t shard = 0;
    const void* data = nullptr;
    Shape byte_strides;
  };

  [[nodiscard]] bool is_laid_out(const Device& device, const Source& target) const;

  std::vector<DevicePatch> patches_;
  std::vector<Destination> destinations_;
  std::shared_ptr<const Memory> tasks_;
  bool is_callers_memory_ = false;
};

}  // namespace sparsesync::cuda
