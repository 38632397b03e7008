#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "backend/device_arrays.h"
#include "base/file.h"
#include "tensor/matching.h"

namespace sparsesync {

// Receives a copy of the weights.
class Sink {
 public:
  virtual ~Sink() = default;
  // Returns the block's slot. It may be asked about a tensor again. `device` holds the block, and
  // is null for the host.
  virtual std::size_t admit(const TensorSpec& tensor, const Box& block, cuda::Device* device) = 0;
  // Several threads may write disjoint boxes at once.
  virtual void overwrite(std::size_t slot, const Box& box, Bytes cells) = 0;
  // The copy, with a shard for each slot, if a device may write it in place.
  [[nodiscard]] virtual const Source* slots() const { return nullptr; }
};

struct SnapshotOptions {
  std::optional<fs::path> folder;  // For nameless files, in place of host memory.
  bool prefers_devices = false;  // A block that comes from a device stays there, if there is room.
  // Whole weights are kept as whole tensors, so that they may be cut differently the next time.
  Coverage coverage = Coverage::kWhole;
};

// The library's own copy of some weights, with a slot for each block.
class Snapshot final : public Sink {
 public:
  explicit Snapshot(SnapshotOptions options) : options_(std::move(options)) {}

  [[nodiscard]] const std::optional<fs::path>& folder() const { return options_.folder; }

  std::size_t admit(const TensorSpec& tensor, const Box& block, cuda::Device* device) override;
  void overwrite(std::size_t slot, const Box& box, Bytes cells) override;
  [[nodiscard]] const Source* slots() const override { return &arrays_; }
  [[nodiscard]] DeviceArrays& arrays() { return arrays_; }

  // Readies a slot that is on the host for comparisons on a device: it moves there, or is pinned.
  void bring_near(std::size_t number, cuda::Device& device);
  // Whether a device has had no room for a block since the last time this was asked.
  bool take_lack_of_room() { return std::exchange(lacked_room_, false); }

 private:
  struct Segment {
    std::shared_ptr<std::uint8_t> pages;
    std::uint64_t bytes = 0;
    std::optional<std::shared_ptr<void>> pin;  // Once that was tried.
  };
  struct Slot {
    std::shared_ptr<Segment> segment;
    std::shared_ptr<const cuda::Memory> memory;
    bool has_tried_device = false;
  };

  std::size_t add_slot(ShardInfo info, cuda::Device* device);
  std::uint8_t* allocate_on_host(std::uint64_t bytes, Slot& slot);
  bool allocate_on(cuda::Device& device, std::uint64_t bytes, Slot& slot);

  SnapshotOptions options_;
  std::map<std::string, std::size_t> whole_tensors_;  // Their slots.
  bool lacked_room_ = false;
  std::vector<Slot> slots_;
  std::weak_ptr<Segment> shared_segment_;
  std::span<std::uint8_t> free_;  // Of that segment.
  std::uint64_t host_bytes_ = 0;
  DeviceArrays arrays_;
};

}  // namespace sparsesync
