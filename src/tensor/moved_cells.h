#pragma once

#include <array>
#include <shared_mutex>
#include <vector>

#include "base/bounds.h"
#include "tensor/arrays.h"

namespace sparsesync {

// Moves bytes to and from memory that the library cannot address, a buffer at a time. Calls come
// from any thread, but never two at once.
class DeviceCopier {
 public:
  static constexpr std::size_t kBufferBytes = 16 * limits::kMiB;
  static constexpr std::size_t kBuffers = 4;

  // Some of the bytes that a shard's cells would be, were they row-major.
  struct Range {
    std::size_t shard = 0;
    std::uint64_t first = 0;
    std::uint64_t bytes = 0;
  };
  // A buffer of 64-bit indices, then `count` cells to find, then as many to put. The indices count
  // cells from the address `origin`, and stay below `span`. There is one for each cell, or else an
  // index and a length for each of some runs of cells.
  struct Scatter {
    std::size_t shard = 0;  // Any one on the device.
    std::uintptr_t origin = 0;
    std::uint64_t span = 0;
    std::size_t cell_bytes = 0;
    std::size_t count = 0;
    std::size_t runs = 0;
  };

  virtual ~DeviceCopier() = default;
  // Host memory of kBufferBytes, which lasts as long as the copier.
  virtual std::uint8_t* buffer(std::size_t number) = 0;
  // Both return once the device is done. The first fills a buffer with the ranges.
  virtual void gather(std::span<const Range> ranges, std::size_t buffer) = 0;
  // Waits for every stream, since an engine's queued kernels still read the old weights.
  virtual void drain() = 0;
  // As Target::write.
  virtual std::uint64_t scatter(const Scatter& scatter, std::size_t buffer) = 0;
};

// The shards that only a DeviceCopier reaches. They are read ahead in the order of their names,
// which is the order of every pass, so a pass copies each byte once however small the tensors are.
class MovedCells {
 public:
  static constexpr int kNotMoved = 0;

  // `devices` has a number for each shard. Its views' addresses are that device's, with no negative
  // strides. The arrays and the copier must outlive this.
  MovedCells(const Arrays& arrays, std::vector<int> devices, DeviceCopier& copier);

  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const;
  // As Resident::window_cells.
  [[nodiscard]] std::uint64_t window_cells() const {
    return 2 * DeviceCopier::kBufferBytes / widest_cell_;
  }
  // One thread at a time.
  std::uint64_t write(std::span<const BlockPatch* const> patches, Direction direction);
  // For when something else may have written to the devices.
  void forget_what_was_read();

 private:
  static constexpr std::uint64_t kNoPage = UINT64_MAX;

  [[nodiscard]] const std::vector<ShardInfo>& shards() const { return arrays_.shards(); }
  void copy_out(std::uint64_t offset, std::span<std::uint8_t> out) const;
  void load(std::uint64_t page) const;
  [[nodiscard]] DeviceCopier::Scatter plan_scatter(
      std::span<const BlockPatch* const> patches) const;
  [[nodiscard]] std::int64_t index_of(const DeviceCopier::Scatter& job, std::size_t shard) const;
  std::uint64_t scatter_cells(std::span<const BlockPatch* const> patches, Direction direction);
  std::uint64_t scatter_runs(std::span<const BlockPatch* const> patches, Direction direction);

  const Arrays& arrays_;
  std::vector<int> devices_;
  DeviceCopier& copier_;
  std::size_t widest_cell_ = 1;
  // The devices' shards lie end to end in one imagined array, whose pages are a buffer long.
  std::vector<std::size_t> order_;
  std::vector<std::uint64_t> starts_;  // For each shard.
  mutable std::shared_mutex mutex_;
  mutable std::array<std::uint64_t, DeviceCopier::kBuffers> pages_{};
  mutable std::array<const std::uint8_t*, DeviceCopier::kBuffers> buffers_{};
};

}  // namespace sparsesync
