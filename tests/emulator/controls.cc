#include "address_space.h"
#include "streams.h"

namespace sparsesync::emulator {

Settings& settings() {
  return state().settings;
}

const Counts& counts() {
  return state().counts;
}

const std::set<std::string>& barriers_reached() {
  return state().barriers;
}

void reseed(std::uint64_t seed) {
  state().random.seed(seed);
}

void* allocate(int device, std::uint64_t bytes) {
  const std::lock_guard lock(state().mutex);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(address_space().allocate(device, bytes));
}

void release(void* address) {
  const std::lock_guard lock(state().mutex);
  address_space().release(reinterpret_cast<std::uint64_t>(address));
}

std::uint8_t* bytes_at(void* address) {
  const std::lock_guard lock(state().mutex);
  return address_space().reach(AddressSpace::kAnyDevice, reinterpret_cast<std::uint64_t>(address),
                               0);
}

void* make_stream(int device) {
  const std::lock_guard lock(state().mutex);
  return &context_of(device).make_stream();
}

void enqueue(void* stream, std::function<void()> work) {
  const std::lock_guard lock(state().mutex);
  static_cast<Stream*>(stream)->enqueue(std::move(work));
}

void finish(void* stream) {
  const std::lock_guard lock(state().mutex);
  static_cast<Stream*>(stream)->run_until(static_cast<Stream*>(stream)->enqueued());
}

// For Python, where tensors in host memory count as a device's.
extern "C" [[gnu::visibility("default")]] void sparsesync_share_host_memory() {
  settings().shares_host_memory = true;
}

}  // namespace sparsesync::emulator
