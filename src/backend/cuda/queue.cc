#include "backend/cuda/queue.h"

#include "base/bus_meter.h"
#include "base/raw.h"

namespace sparsesync::cuda {

Queue::~Queue() {
  try {
    rewind({});
    device_.give_back(std::move(lane_));
  } catch (const std::exception&) {
    // The stream has failed, and what waited for it has said so. It is not used again.
  }
}

void Queue::follow(std::optional<Stream> stream) {
  if (!stream || follows_all_ || std::ranges::count(followed_, *stream) != 0) return;
  device_.call(device_.driver().record_event, lane_->event, *stream);
  device_.call(device_.driver().follow_event, lane_->stream, lane_->event, 0U);
  followed_.push_back(*stream);
}

void Queue::follow_all_streams() {
  if (follows_all_) return;
  const Driver& driver = device_.driver();
  if (driver.record_context.function != nullptr) {
    device_.call(driver.record_context, device_.context(), lane_->event);
    device_.call(driver.follow_event, lane_->stream, lane_->event, 0U);
  } else {
    device_.call(driver.wait_for_context);
  }
  follows_all_ = true;
}

std::shared_ptr<const Memory> Queue::try_to_allocate(std::uint64_t bytes) {
  std::shared_ptr<const Memory> memory = device_.allocate(aligned(bytes), lane_->stream);
  if (memory) in_use_.push_back(memory);
  return memory;
}

std::shared_ptr<const Memory> Queue::allocate(std::uint64_t bytes) {
  bytes = std::max<std::uint64_t>(bytes, 1);
  if (std::shared_ptr<const Memory> memory = try_to_allocate(bytes)) return memory;
  // Kernels' own accesses cannot be counted. They write such memory once, and read it once.
  BusMeter::count(2 * bytes);
  return in_use_.emplace_back(device_.allocate_pinned(aligned(bytes)));
}

Address Queue::reserve(std::uint64_t bytes) {
  return workspace_.take(bytes, [&](std::uint64_t size) { return allocate(size); });
}

std::span<std::uint8_t> Queue::stage(std::uint64_t bytes) {
  const Address address =
      lane_->staging.take(bytes, [&](std::uint64_t size) { return device_.allocate_pinned(size); });
  return {static_cast<std::uint8_t*>(pointer_to(address)), bytes};
}

void Queue::rewind(const Mark& mark) {
  wait();
  workspace_.rewind(mark.workspace);
  lane_->staging.rewind(mark.staging);
  in_use_.resize(mark.allocations);
}

void Queue::copy_across(Address to, Address from, std::uint64_t bytes) {
  if (bytes == 0) return;
  is_busy_ = true;
  device_.call(device_.driver().copy, to, from, bytes, lane_->stream);
  BusMeter::count(bytes);
}

void Queue::copy_in(Address to, Bytes from) {
  copy_across(to, address_of(from.data()), from.size());
}

Address Queue::upload_bytes(Bytes bytes) {
  if (bytes.empty()) return 0;
  const std::span<std::uint8_t> staged = stage(bytes.size());
  std::ranges::copy(bytes, staged.begin());
  const Address address = reserve(bytes.size());
  copy_in(address, staged);
  return address;
}

const std::uint8_t* Queue::download_bytes(Address from, std::uint64_t bytes) {
  std::uint8_t* staged = stage(bytes).data();
  copy_across(address_of(staged), from, bytes);
  return staged;
}

void Queue::launch(Kernel kernel, Launch launch) {
  if (launch.count == 0) return;
  const KernelShape shape = shape_of(kernel);
  void* argument = &launch;
  is_busy_ = true;
  device_.call(device_.driver().launch, device_.function(kernel),
               divide_up(launch.count, shape.tasks_per_block), 1U, 1U, shape.threads, 1U, 1U,
               shape.shared_bytes, lane_->stream, &argument, nullptr);
}

void Queue::wait() {
  if (is_busy_) device_.call(device_.driver().wait_for_stream, lane_->stream);
  is_busy_ = false;
}

}  // namespace sparsesync::cuda
