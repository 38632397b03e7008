#pragma once

#include <array>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "backend/cuda/driver.h"

namespace sparsesync::cuda {

class Device;
struct Lane;

// Memory that a device's kernels can reach. It must outlive the work that uses it.
struct Memory {
  Device& device;
  Address address = 0;
  std::uint64_t bytes = 0;
  std::shared_ptr<void> owner;
};

// Device memory for work on a stream, aligned to 16 bytes, or null if there is no room. The pointer
// is the device's, and its deleter frees it.
using Allocator = std::function<std::shared_ptr<void>(std::uint64_t bytes, Stream stream)>;

// One GPU's primary context, with the kernels loaded. It lasts as long as the process, and any
// thread may use it.
class Device {
 public:
  // Without an allocator, memory comes from the driver. Throws Error.
  Device(const Driver& driver, int ordinal, Allocator allocator);
  ~Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  [[nodiscard]] const Driver& driver() const { return driver_; }
  [[nodiscard]] Handle context() const { return context_; }
  [[nodiscard]] Handle function(Kernel kernel) const {
    return functions_[static_cast<std::size_t>(kernel)];
  }

  // Driver::call, in this device's context.
  template <typename Signature, typename... Arguments>
  void call(const Symbol<Signature>& symbol, Arguments... arguments) const {
    driver_.require(status_of(symbol, arguments...), symbol.name);
  }

  // Null if there is no room.
  std::shared_ptr<const Memory> allocate(std::uint64_t bytes, Stream stream);
  // Throws Error if there is no room.
  std::shared_ptr<const Memory> allocate_pinned(std::uint64_t bytes);
  // Makes copies from host memory faster for as long as the result lives. Null if it cannot.
  std::shared_ptr<void> pin(void* pages, std::uint64_t bytes);

  // For Queue.
  std::unique_ptr<Lane> take_lane();
  void give_back(std::unique_ptr<Lane> lane);

 private:
  // Makes the context current. It also lets this thread allocate and wait while another captures
  // a CUDA graph, which would otherwise ruin the capture.
  class Scope {
   public:
    explicit Scope(const Device& device);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

    [[nodiscard]] int status() const { return status_; }

   private:
    const Driver& driver_;
    int status_;
    int capture_mode_ = kRelaxedCapture;
  };

  template <typename Signature, typename... Arguments>
  int status_of(const Symbol<Signature>& symbol, Arguments... arguments) const {
    const Scope scope(*this);
    return scope.status() != kSuccess ? scope.status() : symbol(arguments...);
  }

  void load_kernels(int device);
  std::shared_ptr<void> allocate_from_driver(std::uint64_t bytes);

  const Driver& driver_;
  Allocator allocator_;
  Handle context_ = nullptr;
  std::array<Handle, kKernelCount> functions_{};
  std::mutex mutex_;
  std::vector<std::unique_ptr<Lane>> idle_lanes_;
};

}  // namespace sparsesync::cuda
