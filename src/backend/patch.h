#pragma once

#include <map>
#include <set>
#include <vector>

#include "backend/cuda/patch_table.h"
#include "backend/spilled_patch.h"
#include "base/thread_pool.h"

namespace sparsesync {

// The changes of any number of chunks, each in the memory of the back end that found them.
class Patch {
 public:
  // One that keeps every change.
  Patch() = default;
  // One that turns incomplete once it passes its budget, and then keeps in memory only the changes
  // of the shards that `is_essential` marks.
  Patch(std::uint64_t budget_bytes, std::vector<bool> is_essential);

  // Has the other changes go to a folder, for as long as it has room. It comes before add().
  void spill_to(const Target& live, fs::path folder) { spilled_.emplace(live, std::move(folder)); }
  void add(ChunkPatch chunk);
  // Turns incomplete now, if so many more bytes would pass the budget.
  void expect(std::uint64_t more_bytes);
  // Forgets that the marked shards change.
  void drop(const std::vector<bool>& is_dropped);

  // Only a complete one can be written backward.
  [[nodiscard]] bool is_complete() const { return is_complete_; }
  [[nodiscard]] bool has_every_change() const { return is_complete_ || spilled_; }
  // Whether a change of one of the shards was added, kept or not.
  [[nodiscard]] bool changes_any(std::span<const std::size_t> shards) const;
  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }
  // All of it, for a target that has nothing on a device.
  [[nodiscard]] const std::vector<BlockPatch>& on_host() const { return on_host_; }

  // Does all that a write can have done in advance. A write does it again if the target has moved.
  void lay_out(const Source& target);
  // As Target::write. It takes one launch and one wait on each device.
  std::uint64_t write(Target& target, Direction direction, ThreadPool& pool);

 private:
  void keep(ChunkPatch chunk);
  void spill(const ChunkPatch& chunk);
  std::vector<ChunkPatch> take_all();
  void lay_out_tables(const Source& target);

  std::uint64_t budget_bytes_ = UINT64_MAX;
  std::vector<bool> is_essential_;
  bool is_complete_ = true;
  std::set<std::size_t> changed_shards_;
  std::optional<SpilledPatch> spilled_;
  std::vector<BlockPatch> on_host_;
  std::map<cuda::Device*, cuda::PatchTable> on_devices_;
  std::uint64_t bytes_ = 0;
};

}  // namespace sparsesync
