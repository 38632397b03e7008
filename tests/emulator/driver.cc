#include <cstring>

#include "address_space.h"
#include "blocks.h"
#include "streams.h"

// The calls of src/backend/cuda/driver.h, with the numbers of NVIDIA's documentation.
namespace sparsesync::emulator {
namespace {

enum Status : int { kOk = 0, kBadValue = 1, kNoMemory = 2, kBadDevice = 101, kNotFound = 500 };
constexpr int kRelaxed = 2;

thread_local std::vector<Context*> pushed_contexts;
thread_local int capture_mode = 0;

// A call that needs a context.
class Call {
 public:
  Call() {
    if (pushed_contexts.empty()) fault("a call has no current context");
  }

  [[nodiscard]] static Context& context() { return *pushed_contexts.back(); }

  static Stream& stream(void* handle) {
    auto* given = static_cast<Stream*>(handle);
    if (given == nullptr) return context().streams.front();
    if (given->device != context().device) fault("a stream is of another context");
    return *given;
  }

  // For calls that may allocate or block.
  static void spare_captures() {
    if (state().settings.is_capturing && capture_mode != kRelaxed) fault("a capture is ruined");
  }

  static bool may_allocate() {
    spare_captures();
    std::uint64_t& left = state().settings.allocations_left;
    return left != 0 && left-- != 0;
  }

  static Status wait_for(const Event& event) {
    spare_captures();
    ++state().counts.waits;
    event.await();
    return kOk;
  }

 private:
  std::lock_guard<std::recursive_mutex> lock_{state().mutex};
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int cuInit(unsigned flags) {
  return flags == 0 ? kOk : kBadValue;
}

int cuDriverGetVersion(int* version) {
  *version = 13000;
  return kOk;
}

int cuGetErrorString(int status, const char** text) {
  *text = status == kBadDevice  ? "invalid device ordinal"
          : status == kNoMemory ? "out of memory"
                                : "invalid argument";
  return kOk;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < kDevices ? kOk : kBadDevice;
}

int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  *value = attribute == 75 ? 9 : 0;
  return attribute == 75 || attribute == 76 ? kOk : kBadValue;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = &context_of(device);
  return kOk;
}

int cuCtxPushCurrent_v2(void* context) {
  pushed_contexts.push_back(static_cast<Context*>(context));
  return kOk;
}

int cuCtxPopCurrent_v2(void** context) {
  const Call call;
  *context = &Call::context();
  pushed_contexts.pop_back();
  return kOk;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return kOk;
}

int cuCtxSynchronize() {
  const Call call;
  return Call::wait_for(Call::context().all_work());
}

int cuCtxRecordEvent(void* context, void* event) {
  const Call call;
  *static_cast<Event*>(event) = static_cast<Context*>(context)->all_work();
  return kOk;
}

int cuModuleLoadData(void** module, const void* image) {
  const Call call;
  Call::spare_captures();
  if (image != nullptr && std::memcmp(image, "\177ELF", 4) != 0) return kBadValue;
  *module = &Call::context();
  return kOk;
}

int cuModuleGetFunction(void** function, void* /*module*/, const char* name) {
  const Call call;
  *function = find_function(name);
  return *function != nullptr ? kOk : kNotFound;
}

// The limit is that of the smallest GPUs that PyTorch supports.
int cuFuncSetAttribute(void* function, int attribute, int value) {
  const Call call;
  if (attribute != 8 || value > 64 * 1024) return kBadValue;
  static_cast<Function*>(function)->most_shared_bytes = static_cast<std::uint32_t>(value);
  return kOk;
}

int cuLaunchKernel(void* handle, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                   unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                   void* stream, void** arguments, void** extra) {
  const auto* function = static_cast<const Function*>(handle);
  const Call call;
  if (blocks == 0 || blocks_y * blocks_z * threads_y * threads_z != 1 || threads == 0 ||
      threads > function->shape.threads || shared_bytes > function->most_shared_bytes ||
      extra != nullptr) {
    return kBadValue;
  }
  ++state().counts.launches;
  Call::stream(stream).enqueue([function,
                                grid = Grid{Call::context().device, blocks, threads, shared_bytes},
                                argument = *static_cast<cuda::Launch*>(arguments[0])] {
    run_grid(*function, grid, argument);
  });
  return kOk;
}

int cuMemAlloc_v2(std::uint64_t* address, std::size_t bytes) {
  const Call call;
  if (bytes == 0) return kBadValue;
  if (!Call::may_allocate() ||
      state().counts.device_bytes + bytes > state().settings.device_room_bytes) {
    return kNoMemory;
  }
  state().counts.device_bytes += bytes;
  *address = address_space().allocate(Call::context().device, bytes);
  return kOk;
}

// It waits for nothing, so work that is still queued faults.
int cuMemFree_v2(std::uint64_t address) {
  const Call call;
  Call::spare_captures();
  state().counts.device_bytes -= address_space().release(address);
  return kOk;
}

int cuMemHostAlloc(void** pages, std::size_t bytes, unsigned /*flags*/) {
  const Call call;
  if (bytes == 0) return kBadValue;
  if (!Call::may_allocate()) return kNoMemory;
  *pages = new std::uint8_t[bytes];
  fill_with_garbage(*pages, bytes);
  address_space().pin(*pages, bytes);
  return kOk;
}

int cuMemFreeHost(void* pages) {
  const Call call;
  Call::spare_captures();
  address_space().unpin(pages);
  delete[] static_cast<std::uint8_t*>(pages);
  return kOk;
}

int cuMemHostRegister_v2(void* pages, std::size_t bytes, unsigned /*flags*/) {
  const Call call;
  if (!Call::may_allocate()) return kNoMemory;
  address_space().pin(pages, bytes);
  return kOk;
}

int cuMemHostUnregister(void* pages) {
  const Call call;
  Call::spare_captures();
  address_space().unpin(pages);
  return kOk;
}

int cuMemcpyAsync(std::uint64_t to, std::uint64_t from, std::size_t bytes, void* stream) {
  const Call call;
  const int device = Call::context().device;
  AddressSpace& space = address_space();
  if (state().settings.shares_host_memory || AddressSpace::is_device(from) ||
      space.is_pinned(from, bytes)) {
    Call::stream(stream).enqueue([=, &space] {
      std::memcpy(space.reach(device, to, bytes), space.reach(device, from, bytes), bytes);
    });
    return kOk;
  }
  // Pageable memory is staged before the call returns.
  const auto* first =
      reinterpret_cast<const std::uint8_t*>(from);  // NOLINT(performance-no-int-to-ptr)
  state().counts.bus_bytes += bytes;
  Call::stream(stream).enqueue([=, &space, staged = std::vector(first, first + bytes)] {
    std::memcpy(space.reach(device, to, bytes), staged.data(), bytes);
  });
  return kOk;
}

int cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  const Call call;
  *lowest = 0;
  *highest = -5;
  return kOk;
}

// Only streams that do not wait for the default stream are emulated.
int cuStreamCreateWithPriority(void** stream, unsigned flags, int /*priority*/) {
  const Call call;
  *stream = &Call::context().make_stream();
  return flags == 1 ? kOk : kBadValue;
}

int cuStreamSynchronize(void* stream) {
  const Call call;
  Event event;
  event.add(Call::stream(stream));
  return Call::wait_for(event);
}

int cuEventCreate(void** event, unsigned /*flags*/) {
  const Call call;
  *event = &Call::context().events.emplace_back();
  return kOk;
}

int cuEventRecord(void* event, void* stream) {
  const Call call;
  Event& recorded = *static_cast<Event*>(event) = {};
  recorded.add(Call::stream(stream));
  return kOk;
}

int cuStreamWaitEvent(void* stream, void* event, unsigned /*flags*/) {
  const Call call;
  if (state().settings.ignores_events) return kOk;
  Call::stream(stream).enqueue([recorded = *static_cast<Event*>(event)] { recorded.await(); });
  return kOk;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace sparsesync::emulator
