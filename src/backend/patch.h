#pragma once

#include <functional>
#include <map>
#include <vector>

#include "backend/cuda/patch_table.h"
#include "base/thread_pool.h"

namespace sparsesync {

// The changes of any number of chunks, each in the memory of the back end that found them.
class Patch {
 public:
  void add(ChunkPatch chunk);
  void drop_shards(const std::function<bool(std::size_t shard)>& is_dropped);

  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }
  // All of it, for a target that has nothing on a device.
  [[nodiscard]] const std::vector<BlockPatch>& on_host() const { return on_host_; }

  // Does all that a write can have done in advance. A write does it again if the target has moved.
  void lay_out(const Source& target);
  // As Target::write. It takes one launch and one wait on each device.
  std::uint64_t write(Target& target, Direction direction, ThreadPool& pool);

 private:
  std::vector<BlockPatch> on_host_;
  std::map<cuda::Device*, cuda::PatchTable> on_devices_;
  std::uint64_t bytes_ = 0;
};

}  // namespace sparsesync
