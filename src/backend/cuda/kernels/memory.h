#pragma once

#include "backend/cuda/tasks.h"

// Kernels reach memory only through these. The tests' emulated driver brings its own first three,
// which check every access.
namespace sparsesync::cuda {

#ifdef __CUDACC_RTC__
#define SPARSESYNC_UNROLL _Pragma("unroll")
#define SPARSESYNC_NO_UNROLL _Pragma("unroll 1")

template <typename Item>
Item& at(Address address, std::int64_t index = 0) {
  // Saying that the memory is global, with __cvta_global_to_generic, hangs every NVRTC 12.
  return reinterpret_cast<Item*>(address)[index];
}

inline void* shared_memory() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return bytes;
}

inline void require_in_bounds(bool /*holds*/) {}
#endif

template <typename Item>
Item& at(const Array<Item>& array, std::uint32_t index) {
  require_in_bounds(index < array.size);
  return at<Item>(array.address, index);
}

// It holds garbage at first.
template <Kernel kKernel, typename Shared>
Shared& shared_of() {
  static_assert(sizeof(Shared) <= shape_of(kKernel).shared_bytes);
  return *static_cast<Shared*>(shared_memory());
}

// Calls `visit` with a value of the unsigned type that is `cell_bytes` wide, which is at most 4.
template <typename Visit>
void with_coded_cell(std::size_t cell_bytes, Visit visit) {
  if (cell_bytes == 2) return visit(std::uint16_t{});
  if (cell_bytes == 4) return visit(std::uint32_t{});
  visit(std::uint8_t{});
}

// The same for any width.
template <typename Visit>
void with_cell(std::size_t cell_bytes, Visit visit) {
  if (cell_bytes == 8) return visit(std::uint64_t{});
  with_coded_cell(cell_bytes, visit);
}

}  // namespace sparsesync::cuda
