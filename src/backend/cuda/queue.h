#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backend/cuda/arena.h"
#include "sparsesync/bytes.h"

namespace sparsesync::cuda {

// What a queue needs that is slow to make, and so is kept for the next.
struct Lane {
  Stream stream = nullptr;
  Handle event = nullptr;
  Arena staging;
};

// A stream of the lowest priority, with a workspace on the device and staging in pinned memory.
// Work runs in order, and only wait() blocks. What it hands out is good until rewind().
class Queue {
 public:
  struct Mark {
    Arena::Mark workspace;
    Arena::Mark staging;
    std::size_t allocations = 0;
  };

  explicit Queue(Device& device) : device_(device), lane_(device.take_lane()) {}
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  [[nodiscard]] Device& device() const { return device_; }

  // Later work comes after what one stream, or every stream of the device, has queued. A queue
  // serves one call, during which the weights are still, so asking again does nothing.
  void follow(std::optional<Stream> stream);
  void follow_all_streams();

  // Memory that lasts until rewind(), and for as long as the caller holds it. The first gives null
  // if the device is full. The second then gives pinned host memory, which kernels reach more
  // slowly.
  std::shared_ptr<const Memory> try_to_allocate(std::uint64_t bytes);
  std::shared_ptr<const Memory> allocate(std::uint64_t bytes);

  Address reserve(std::uint64_t bytes);
  std::span<std::uint8_t> stage(std::uint64_t bytes);
  [[nodiscard]] std::uint64_t workspace_bytes() const { return workspace_.mark().taken_bytes; }
  [[nodiscard]] Mark mark() const {
    return {workspace_.mark(), lane_->staging.mark(), in_use_.size()};
  }
  // Waits first.
  void rewind(const Mark& mark);

  // `from` must stay as it is until the next wait.
  void copy_in(Address to, Bytes from);
  // Into the workspace. The items need not last.
  template <typename Item>
  Address upload(std::span<const Item> items) {
    return upload_bytes({reinterpret_cast<const std::uint8_t*>(items.data()), items.size_bytes()});
  }
  // The result is filled by the next wait.
  template <typename Item>
  std::span<const Item> download(Address from, std::size_t count) {
    return {reinterpret_cast<const Item*>(download_bytes(from, count * sizeof(Item))), count};
  }

  void launch(Kernel kernel, Launch launch);
  // Uploads the tasks and launches them. Returns where the tasks are.
  template <typename Task>
  Address run(Kernel kernel, std::span<const Task> tasks, Address results = 0) {
    const Address address = upload(tasks);
    launch(kernel, {address, results, static_cast<std::uint32_t>(tasks.size())});
    return address;
  }

  void wait();

 private:
  Address upload_bytes(Bytes bytes);
  const std::uint8_t* download_bytes(Address from, std::uint64_t bytes);
  void copy_across(Address to, Address from, std::uint64_t bytes);

  Device& device_;
  std::unique_ptr<Lane> lane_;
  Arena workspace_;
  std::vector<std::shared_ptr<const Memory>> in_use_;
  std::vector<Stream> followed_;
  bool follows_all_ = false;
  bool is_busy_ = false;
};

}  // namespace sparsesync::cuda
