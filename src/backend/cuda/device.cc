#include "backend/cuda/device.h"

#include "backend/cuda/compiler.h"
#include "backend/cuda/queue.h"

namespace sparsesync::cuda {

Device::Scope::Scope(const Device& device)
    : driver_(device.driver_), status_(driver_.push_context(device.context_)) {
  if (status_ == kSuccess) driver_.exchange_capture_mode(&capture_mode_);
}

Device::Scope::~Scope() {
  if (status_ != kSuccess) return;
  driver_.exchange_capture_mode(&capture_mode_);
  Handle popped = nullptr;
  driver_.pop_context(&popped);
}

Device::Device(const Driver& driver, int ordinal, Allocator allocator)
    : driver_(driver), allocator_(std::move(allocator)) {
  int device = 0;
  driver_.call(driver_.get_device, &device, ordinal);
  driver_.call(driver_.retain_context, &context_, device);
  load_kernels(device);
}

Device::~Device() = default;

void Device::load_kernels(int device) {
  int major = 0;
  int minor = 0;
  int version = 0;
  driver_.call(driver_.get_attribute, &major, kMajorAttribute, device);
  driver_.call(driver_.get_attribute, &minor, kMinorAttribute, device);
  driver_.call(driver_.version, &version);
  // The emulated driver has the kernels built in.
  const Buffer image =
      driver_.is_emulated ? Buffer() : kernel_image(10 * major + minor, version / 1000);
  Handle module = nullptr;
  call(driver_.load_module, &module, image.data());
  for (std::size_t kernel = 0; kernel < kKernelCount; ++kernel) {
    const KernelShape shape = shape_of(static_cast<Kernel>(kernel));
    call(driver_.get_function, &functions_[kernel], module, shape.name);
    call(driver_.set_function_attribute, functions_[kernel], kDynamicSharedAttribute,
         static_cast<int>(shape.shared_bytes));
  }
}

std::shared_ptr<void> Device::allocate_from_driver(std::uint64_t bytes) {
  Address address = 0;
  const int status = status_of(driver_.allocate, &address, bytes);
  if (status == kOutOfMemory) return nullptr;
  driver_.require(status, driver_.allocate.name);
  return {pointer_to(address), [this](void* start) { status_of(driver_.free, address_of(start)); }};
}

std::shared_ptr<const Memory> Device::allocate(std::uint64_t bytes, Stream stream) {
  const Scope scope(*this);
  std::shared_ptr<void> owner =
      allocator_ ? allocator_(bytes, stream) : allocate_from_driver(bytes);
  if (!owner) return nullptr;
  return std::make_shared<const Memory>(Memory{*this, address_of(owner.get()), bytes, owner});
}

std::shared_ptr<const Memory> Device::allocate_pinned(std::uint64_t bytes) {
  void* pages = nullptr;
  const int status =
      status_of(driver_.allocate_pinned, &pages, bytes, kPortable | kMappedToDevices);
  if (status == kOutOfMemory) {
    fail<Error>(
        "there is no room for {} more bytes of pinned host memory. Free some, and try again.",
        bytes);
  }
  driver_.require(status, driver_.allocate_pinned.name);
  const std::shared_ptr<void> owner(pages,
                                    [this](void* start) { status_of(driver_.free_pinned, start); });
  return std::make_shared<const Memory>(Memory{*this, address_of(pages), bytes, owner});
}

std::shared_ptr<void> Device::pin(void* pages, std::uint64_t bytes) {
  if (status_of(driver_.pin, pages, bytes, kPortable) != kSuccess) return nullptr;
  return {pages, [this](void* start) { status_of(driver_.unpin, start); }};
}

std::unique_ptr<Lane> Device::take_lane() {
  {
    const std::lock_guard lock(mutex_);
    if (!idle_lanes_.empty()) {
      std::unique_ptr<Lane> lane = std::move(idle_lanes_.back());
      idle_lanes_.pop_back();
      return lane;
    }
  }
  auto lane = std::make_unique<Lane>();
  int lowest = 0;
  int highest = 0;
  call(driver_.get_priorities, &lowest, &highest);
  call(driver_.create_stream, &lane->stream, kNonBlockingStream, lowest);
  call(driver_.create_event, &lane->event, kUntimedEvent);
  return lane;
}

void Device::give_back(std::unique_ptr<Lane> lane) {
  const std::lock_guard lock(mutex_);
  idle_lanes_.push_back(std::move(lane));
}

}  // namespace sparsesync::cuda
