#pragma once

#include <cstddef>

#include "backend/cuda/library.h"
#include "backend/cuda/tasks.h"

// The part of CUDA's driver API that is used. Its ABI is stable, so no toolkit is needed to build.
namespace sparsesync::cuda {

using Handle = void*;
using Stream = Handle;

inline constexpr int kSuccess = 0;
inline constexpr int kOutOfMemory = 2;

inline constexpr int kMajorAttribute = 75;
inline constexpr int kMinorAttribute = 76;
inline constexpr int kDynamicSharedAttribute = 8;
inline constexpr int kRelaxedCapture = 2;
inline constexpr unsigned kNonBlockingStream = 1;
inline constexpr unsigned kUntimedEvent = 2;
inline constexpr unsigned kPortable = 1;
inline constexpr unsigned kMappedToDevices = 2;

struct Driver {
  void* library;
  bool is_emulated;

  Symbol<int(unsigned)> init{library, "cuInit"};
  Symbol<int(int*)> version{library, "cuDriverGetVersion"};
  Symbol<int(int, const char**)> describe_error{library, "cuGetErrorString"};
  Symbol<int(int*, int)> get_device{library, "cuDeviceGet"};
  Symbol<int(int*, int, int)> get_attribute{library, "cuDeviceGetAttribute"};

  Symbol<int(Handle*, int)> retain_context{library, "cuDevicePrimaryCtxRetain"};
  Symbol<int(Handle)> push_context{library, "cuCtxPushCurrent_v2"};
  Symbol<int(Handle*)> pop_context{library, "cuCtxPopCurrent_v2"};
  Symbol<int(int*)> exchange_capture_mode{library, "cuThreadExchangeStreamCaptureMode"};
  Symbol<int()> wait_for_context{library, "cuCtxSynchronize"};
  // Drivers from before CUDA 12.5 lack it.
  Symbol<int(Handle, Handle)> record_context{library, "cuCtxRecordEvent", true};

  Symbol<int(Handle*, const void*)> load_module{library, "cuModuleLoadData"};
  Symbol<int(Handle*, Handle, const char*)> get_function{library, "cuModuleGetFunction"};
  Symbol<int(Handle, int, int)> set_function_attribute{library, "cuFuncSetAttribute"};
  Symbol<int(Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream,
             void**, void**)>
      launch{library, "cuLaunchKernel"};

  Symbol<int(Address*, std::size_t)> allocate{library, "cuMemAlloc_v2"};
  Symbol<int(Address)> free{library, "cuMemFree_v2"};
  Symbol<int(void**, std::size_t, unsigned)> allocate_pinned{library, "cuMemHostAlloc"};
  Symbol<int(void*)> free_pinned{library, "cuMemFreeHost"};
  Symbol<int(void*, std::size_t, unsigned)> pin{library, "cuMemHostRegister_v2"};
  Symbol<int(void*)> unpin{library, "cuMemHostUnregister"};
  Symbol<int(Address, Address, std::size_t, Stream)> copy{library, "cuMemcpyAsync"};

  Symbol<int(int*, int*)> get_priorities{library, "cuCtxGetStreamPriorityRange"};
  Symbol<int(Stream*, unsigned, int)> create_stream{library, "cuStreamCreateWithPriority"};
  Symbol<int(Stream)> wait_for_stream{library, "cuStreamSynchronize"};
  Symbol<int(Handle*, unsigned)> create_event{library, "cuEventCreate"};
  Symbol<int(Handle, Stream)> record_event{library, "cuEventRecord"};
  Symbol<int(Stream, Handle, unsigned)> follow_event{library, "cuStreamWaitEvent"};

  // Throws Error unless `status` is kSuccess.
  void require(int status, const char* call) const;

  template <typename Signature, typename... Arguments>
  void call(const Symbol<Signature>& symbol, Arguments... arguments) const {
    require(symbol(arguments...), symbol.name);
  }
};

// Throws Error, which says why there is none.
const Driver& load_driver(bool is_emulated);

inline void* pointer_to(Address address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

inline Address address_of(const void* pointer) {
  return reinterpret_cast<Address>(pointer);
}

}  // namespace sparsesync::cuda
