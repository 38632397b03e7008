#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "backend/device_arrays.h"
#include "base/file.h"

namespace sparsesync {

// The library's own copy of some blocks of weights, each in a slot.
class PrivateCopy final : public Sink {
 public:
  // On the host it is in nameless files in `folder`, if one is given. With `prefers_devices`, a
  // block that comes from a device is kept there, if there is room.
  PrivateCopy(std::optional<fs::path> folder, bool prefers_devices)
      : folder_(std::move(folder)), prefers_devices_(prefers_devices) {}

  // Each call makes a new slot.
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

  std::uint8_t* allocate_on_host(std::uint64_t bytes, Slot& slot);
  bool allocate_on(cuda::Device& device, std::uint64_t bytes, Slot& slot);

  std::optional<fs::path> folder_;
  bool prefers_devices_;
  bool lacked_room_ = false;
  std::vector<Slot> slots_;
  std::weak_ptr<Segment> shared_segment_;
  std::span<std::uint8_t> free_;  // Of that segment.
  std::uint64_t host_bytes_ = 0;
  DeviceArrays arrays_;
};

}  // namespace sparsesync
