#include "backend/snapshot.h"

#include "backend/cuda/queue.h"
#include "base/folder.h"
#include "base/memory.h"
#include "tensor/dtype.h"

namespace sparsesync {

std::size_t Snapshot::admit(const TensorSpec& tensor, const Box& block, cuda::Device* device) {
  ShardInfo info{tensor.name, tensor.dtype, tensor.shape, block, true};
  if (options_.coverage == Coverage::kPart) return add_slot(std::move(info), device);
  info.box = whole_box(cell_shape(tensor.dtype, tensor.shape));
  const auto earlier = whole_tensors_.find(tensor.name);
  if (earlier == whole_tensors_.end()) {
    return whole_tensors_[tensor.name] = add_slot(std::move(info), device);
  }
  require_same_tensor(arrays_.shards()[earlier->second], info);
  return earlier->second;
}

std::size_t Snapshot::add_slot(ShardInfo info, cuda::Device* device) {
  const std::uint64_t bytes = bytes_in({&info, 1});
  Slot slot;
  if (device != nullptr && allocate_on(*device, bytes, slot)) {
    arrays_.add(std::move(info), cuda::pointer_to(slot.memory->address), device);
  } else {
    arrays_.add(std::move(info), allocate_on_host(bytes, slot), nullptr);
  }
  slots_.push_back(std::move(slot));
  return slots_.size() - 1;
}

void Snapshot::overwrite(std::size_t slot, const Box& box, Bytes cells) {
  arrays_.overwrite(slot, box, cells);
}

void Snapshot::bring_near(std::size_t number, cuda::Device& device) {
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
  if (!options_.folder && !segment.pin)
    segment.pin = device.pin(segment.pages.get(), segment.bytes);
}

bool Snapshot::allocate_on(cuda::Device& device, std::uint64_t bytes, Slot& slot) {
  if (!options_.prefers_devices || bytes == 0) return false;
  slot.has_tried_device = true;
  slot.memory = cuda::Queue(device).try_to_allocate(bytes);
  lacked_room_ = lacked_room_ || !slot.memory;
  return slot.memory != nullptr;
}

// Small tensors share segments, which grow with the copy so that there are few of them.
std::uint8_t* Snapshot::allocate_on_host(std::uint64_t bytes, Slot& slot) {
  constexpr std::uint64_t kAlignment = 64;
  if (bytes == 0) return nullptr;
  bytes = divide_up(bytes, kAlignment) * kAlignment;
  host_bytes_ += bytes;
  slot.segment = shared_segment_.lock();
  if (!slot.segment || bytes > free_.size()) {
    const std::uint64_t shared_bytes = std::min(host_bytes_, 32 * limits::kMiB);
    const std::uint64_t size = bytes > 4 * limits::kMiB ? bytes : shared_bytes;
    if (options_.folder) make_folders(*options_.folder);
    slot.segment = std::make_shared<Segment>(
        Segment{options_.folder ? File::temporary(options_.folder).map_for_writing(size)
                                : allocate_pages(size),
                size});
    if (size == bytes) return slot.segment->pages.get();
    shared_segment_ = slot.segment;
    free_ = {slot.segment->pages.get(), size};
  }
  return std::exchange(free_, free_.subspan(bytes)).data();
}

}  // namespace sparsesync
