#include "backend/private_copy.h"

#include "backend/cuda/queue.h"
#include "base/folder.h"
#include "base/memory.h"

namespace sparsesync {

std::size_t PrivateCopy::admit(const TensorSpec& tensor, const Box& block, cuda::Device* device) {
  const std::uint64_t bytes = volume(block.extent) * cell_bytes(tensor.dtype);
  ShardInfo info{tensor.name, tensor.dtype, tensor.shape, block, true};
  Slot slot;
  if (device != nullptr && allocate_on(*device, bytes, slot)) {
    arrays_.add(std::move(info), cuda::pointer_to(slot.memory->address), device);
  } else {
    arrays_.add(std::move(info), allocate_on_host(bytes, slot), nullptr);
  }
  slots_.push_back(std::move(slot));
  return slots_.size() - 1;
}

void PrivateCopy::overwrite(std::size_t slot, const Box& box, Bytes cells) {
  arrays_.overwrite(slot, box, cells);
}

void PrivateCopy::bring_near(std::size_t number, cuda::Device& device) {
  if (!slots_[number].segment) return;
  const std::uint64_t bytes = bytes_in({&arrays_.shards()[number], 1});
  Slot moved;
  if (!std::exchange(slots_[number].has_tried_device, true) && allocate_on(device, bytes, moved)) {
    cuda::Queue queue(device);
    queue.copy_in(moved.memory->address,
                  {static_cast<const std::uint8_t*>(arrays_.view(number).data), bytes});
    queue.wait();
    arrays_.relocate(number, cuda::pointer_to(moved.memory->address), &device);
    slots_[number] = std::move(moved);
    return;
  }
  Segment& segment = *slots_[number].segment;
  if (!folder_ && !segment.pin) segment.pin = device.pin(segment.pages.get(), segment.bytes);
}

bool PrivateCopy::allocate_on(cuda::Device& device, std::uint64_t bytes, Slot& slot) {
  if (!prefers_devices_ || bytes == 0) return false;
  slot.has_tried_device = true;
  slot.memory = cuda::Queue(device).try_to_allocate(bytes);
  lacked_room_ = lacked_room_ || !slot.memory;
  return slot.memory != nullptr;
}

// Small tensors share segments, which grow with the copy so that there are few of them.
std::uint8_t* PrivateCopy::allocate_on_host(std::uint64_t bytes, Slot& slot) {
  constexpr std::uint64_t kAlignment = 64;
  if (bytes == 0) return nullptr;
  bytes = divide_up(bytes, kAlignment) * kAlignment;
  host_bytes_ += bytes;
  slot.segment = shared_segment_.lock();
  if (!slot.segment || bytes > free_.size()) {
    const std::uint64_t shared_bytes = std::min(host_bytes_, 32 * limits::kMiB);
    const std::uint64_t size = bytes > 4 * limits::kMiB ? bytes : shared_bytes;
    if (folder_) make_folders(*folder_);
    slot.segment = std::make_shared<Segment>(Segment{
        folder_ ? File::temporary(folder_).map_for_writing(size) : allocate_pages(size), size});
    if (size == bytes) return slot.segment->pages.get();
    shared_segment_ = slot.segment;
    free_ = {slot.segment->pages.get(), size};
  }
  return std::exchange(free_, free_.subspan(bytes)).data();
}

}  // namespace sparsesync
