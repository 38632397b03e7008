#include <array>

#include "address_space.h"
#include "blocks.h"

// What CUDA C++ has and plain C++ lacks, and what kernels/memory.h leaves to the platform.
#define __global__
#define __noinline__
#define __launch_bounds__(threads, blocks)
#define threadIdx ::sparsesync::emulator::running.thread
#define blockIdx ::sparsesync::emulator::running.block
#define SPARSESYNC_TEXT(line) #line
#define SPARSESYNC_SITE(line) __FILE__ ":" SPARSESYNC_TEXT(line)
#define __syncthreads() ::sparsesync::emulator::reach_barrier(SPARSESYNC_SITE(__LINE__))
#define SPARSESYNC_UNROLL
#define SPARSESYNC_NO_UNROLL

namespace sparsesync::cuda {

template <typename Item>
Item& at(Address address, std::int64_t index = 0) {
  address += index * sizeof(Item);
  if (address % alignof(Item) != 0) emulator::fault("an access is misaligned");
  return *reinterpret_cast<Item*>(
      emulator::address_space().reach(emulator::running.device, address, sizeof(Item)));
}

inline void* shared_memory() {
  return emulator::running.shared_memory;
}

inline void require_in_bounds(bool holds) {
  if (!holds) emulator::fault("an index is past the end of its array");
}

// Threads run one at a time.
inline void atomicAdd(std::uint32_t* total, std::uint32_t value) {
  *total += value;
}

}  // namespace sparsesync::cuda

#include "backend/cuda/kernels/entries.h"

namespace sparsesync::emulator {

Function* find_function(std::string_view name) {
  using cuda::Kernel;
  static std::array<Function, cuda::kKernelCount> functions = {{
      {cuda::copy_cells, shape_of(Kernel::kCopy)},
      {cuda::scan_cells, shape_of(Kernel::kScan)},
      {cuda::list_changes, shape_of(Kernel::kList)},
      {cuda::rank_changes, shape_of(Kernel::kRank)},
      {cuda::code_changes, shape_of(Kernel::kCode)},
      {cuda::locate_changes, shape_of(Kernel::kLocate)},
      {cuda::step_changes, shape_of(Kernel::kStep)},
      {cuda::find_peaks, shape_of(Kernel::kPeaks)},
      {cuda::quantize_cells, shape_of(Kernel::kQuantize)},
      {cuda::write_changes, shape_of(Kernel::kWrite)},
  }};
  for (Function& function : functions) {
    if (function.shape.name == name) return &function;
  }
  return nullptr;
}

}  // namespace sparsesync::emulator
