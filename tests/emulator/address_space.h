#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "state.h"

namespace sparsesync::emulator {

// A device address has an allocation's number and an offset, in bits that no host pointer has.
class AddressSpace {
 public:
  static bool is_device(std::uint64_t address) { return address >> kMarkBit == 1; }

  std::uint64_t allocate(int device, std::uint64_t bytes);
  // Returns its size.
  std::uint64_t release(std::uint64_t address);

  void pin(const void* start, std::uint64_t bytes);
  void unpin(const void* start);
  [[nodiscard]] bool is_pinned(std::uint64_t address, std::uint64_t bytes) const;

  static constexpr int kAnyDevice = -1;
  // The host's pointer to bytes that a device is to reach.
  [[nodiscard]] std::uint8_t* reach(int device, std::uint64_t address, std::uint64_t bytes) const {
    if (!is_device(address)) return reach_host(address, bytes);
    const Allocation& allocation = allocations_[number_in(address)];
    const std::uint64_t offset = address % (std::uint64_t{1} << kOffsetBits);
    if (offset + bytes > allocation.bytes) fault("an access is outside every allocation");
    if (device != kAnyDevice && device != allocation.device)
      fault("an access is to another device");
    return allocation.memory.get() + offset;
  }

 private:
  static constexpr unsigned kMarkBit = 60;
  static constexpr unsigned kOffsetBits = 40;
  static constexpr std::size_t kMostAllocations = 1 << 17;

  struct Allocation {
    std::unique_ptr<std::uint8_t[]> memory;
    std::uint64_t bytes = 0;
    int device = 0;
  };

  static std::size_t number_in(std::uint64_t address) {
    return (address >> kOffsetBits) % kMostAllocations;
  }
  [[nodiscard]] std::uint8_t* reach_host(std::uint64_t address, std::uint64_t bytes) const;

  std::vector<Allocation> allocations_{kMostAllocations};
  std::size_t last_number_ = 0;
  std::map<std::uint64_t, std::uint64_t> pinned_;  // From each start to its end.
};

inline AddressSpace& address_space() {
  static AddressSpace& space = *new AddressSpace();
  return space;
}

void fill_with_garbage(void* memory, std::uint64_t bytes);

}  // namespace sparsesync::emulator
