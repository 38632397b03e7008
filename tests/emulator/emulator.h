#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>

// A CUDA driver for two devices that runs on the CPU. It runs the kernels' own source, and is as
// hostile as the real one is allowed to be:
// - queued work runs as late as streams and events let it;
// - a block's threads run one at a time, in a random order, from each barrier to the next;
// - device addresses are not the host's, and fresh memory is garbage.
// It aborts at an access that is misaligned, out of bounds or to another device, at a barrier that
// not all threads reach, and at a call with no context. It says nothing about speed.
#pragma GCC visibility push(default)
namespace sparsesync::emulator {

inline constexpr int kDevices = 2;

struct Settings {
  std::uint64_t device_room_bytes = UINT64_MAX;  // For allocations that are alive at once.
  // After this many more allocations, of any kind, the rest fail.
  std::uint64_t allocations_left = UINT64_MAX;
  bool is_capturing = false;        // Another thread captures a graph, in the global mode.
  bool shares_host_memory = false;  // Any host memory may stand in for a device's.

  // Faults to plant.
  std::string skipped_barrier;  // As barriers_reached() names it.
  bool ignores_events = false;
  std::string skipped_kernel;
};

struct Counts {
  std::uint64_t launches = 0;
  std::uint64_t waits = 0;
  std::uint64_t bus_bytes = 0;
  std::uint64_t device_bytes = 0;  // That are allocated now.
};

// These are for when no other thread is in the driver.
Settings& settings();
const Counts& counts();
const std::set<std::string>& barriers_reached();
void reseed(std::uint64_t seed);

// What a trainer or an engine would do by itself. It counts for nothing.
void* allocate(int device, std::uint64_t bytes);
void release(void* address);
std::uint8_t* bytes_at(void* address);  // For the host to read and write at once.
void* make_stream(int device);
void enqueue(void* stream, std::function<void()> work);
void finish(void* stream);

}  // namespace sparsesync::emulator
#pragma GCC visibility pop
