#include "address_space.h"

#include <cstring>
#include <utility>

namespace sparsesync::emulator {

void fill_with_garbage(void* memory, std::uint64_t bytes) {
  if (bytes != 0) std::memset(memory, static_cast<int>(1 + state().random() % 255), bytes);
}

// Numbers go round, so that an address that was freed stays bad for a long time.
std::uint64_t AddressSpace::allocate(int device, std::uint64_t bytes) {
  for (std::size_t tries = 0; tries < kMostAllocations; ++tries) {
    last_number_ = (last_number_ + 1) % kMostAllocations;
    Allocation& allocation = allocations_[last_number_];
    if (allocation.memory) continue;
    allocation = {std::make_unique_for_overwrite<std::uint8_t[]>(bytes), bytes, device};
    fill_with_garbage(allocation.memory.get(), bytes);
    return std::uint64_t{1} << kMarkBit | last_number_ << kOffsetBits;
  }
  fault("there are too many allocations");
}

std::uint64_t AddressSpace::release(std::uint64_t address) {
  Allocation& allocation = allocations_[number_in(address)];
  if (!is_device(address) || !allocation.memory) fault("memory is freed that is not allocated");
  return std::exchange(allocation, {}).bytes;
}

void AddressSpace::pin(const void* start, std::uint64_t bytes) {
  const auto address = reinterpret_cast<std::uint64_t>(start);
  if (!pinned_.emplace(address, address + bytes).second) fault("memory is pinned twice");
}

void AddressSpace::unpin(const void* start) {
  if (pinned_.erase(reinterpret_cast<std::uint64_t>(start)) == 0) fault("memory is not pinned");
}

bool AddressSpace::is_pinned(std::uint64_t address, std::uint64_t bytes) const {
  const auto after = pinned_.upper_bound(address);
  if (after == pinned_.begin() || std::prev(after)->second <= address) return false;
  if (address + bytes > std::prev(after)->second) fault("an access runs past pinned memory");
  return true;
}

std::uint8_t* AddressSpace::reach_host(std::uint64_t address, std::uint64_t bytes) const {
  if (!state().settings.shares_host_memory) {
    if (!is_pinned(address, bytes)) fault("an access is to host memory that is not pinned");
    state().counts.bus_bytes += bytes;
  }
  return reinterpret_cast<std::uint8_t*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace sparsesync::emulator
