#pragma once

#include <array>
#include <cstdint>

#include "codec/boundaries.h"
#include "kernels/fp8.h"
#include "kernels/sum_keys.h"
#include "tensor/cell_format.h"

// What the host and the kernels tell each other. A task is one chunk's work. Freestanding.
namespace sparsesync::cuda {

using Address = std::uint64_t;

template <typename Item>
struct Array {
  Address address = 0;
  std::uint32_t size = 0;
};

// A tensor of more dimensions stays with the host back end.
inline constexpr std::size_t kMostDimensions = 5;

enum class Float : std::uint8_t { kNone, kF64, kF32, kBF16, kF16 };

// The cells of a chunk in row-major order, as contiguous runs. They are cast as they are read.
struct View {
  Address address = 0;
  std::uint32_t cells = 0;
  std::uint32_t run = 0;
  std::uint8_t stored_bytes = 0;
  Float from = Float::kNone;
  Float to = Float::kNone;
  std::uint8_t dimensions = 0;  // Outside a run. They are listed innermost first.
  std::array<std::uint32_t, kMostDimensions - 1> extents{};
  std::array<std::int64_t, kMostDimensions> strides{};  // In cells.

  [[nodiscard]] std::uint32_t cell_bytes() const { return to == Float::kNone ? stored_bytes : 2; }
  [[nodiscard]] bool is_plain() const { return dimensions == 0 && to == Float::kNone; }
};

// Changed cells. With no positions they are all the cells. A tracker's have no new cells.
struct ChangeList {
  Address positions = 0;
  Address old_cells = 0;
  Address new_cells = 0;
  std::uint32_t count = 0;
};

struct CopyTask {
  View from;
  View to;
};

// Sums `after`, and marks where it differs from `before` if that has any cells.
struct ScanTask {
  View before;
  View after;
  View numbers;  // Its addresses are the cells' indices in the whole tensor.
  Address mask = 0;
};

struct Scanned {
  kernels::SumLanes sum;
  std::uint32_t changed;
};

// Lists what a scan marked, in order of place. The result is what the sum gained.
struct ListTask {
  Address scan = 0;
  ChangeList changes;
};

// What one kernel of the codec leaves for the next.
struct ChunkState {
  ClassBoundaries boundaries;
  ClassStarts starts;
  std::array<std::uint32_t, kernels::kMostClasses> class_sizes;
  std::uint32_t bits_read;
  bool uses_exponents;
};

// The result is the payload's bytes, or zero if it did not fit.
struct EncodeTask {
  Address list = 0;
  CellFormat format;
  Address state = 0;
  Array<std::uint32_t> tags;
  Array<std::uint32_t> sizes;
  Array<std::uint64_t> payload;
};

// For a payload of the sparse route. The result is the number of changes, or kRejected.
struct DecodeTask {
  View cells;
  View numbers;
  CellFormat format;
  Array<std::uint64_t> payload;  // Padded with zeros.
  std::uint32_t payload_bytes = 0;
  Address state = 0;
  Array<std::uint32_t> items;
};

inline constexpr std::uint32_t kRejected = ~0U;

// The second half of decoding, once there is room for the changes.
struct StepTask {
  Address decode = 0;
  ChangeList changes;
};

struct Stepped {
  kernels::SumLanes gain;
  std::uint32_t is_rejected;
};

// Its one result is shared by all tasks, and set if a cell held neither its old nor its new bits.
struct WriteTask {
  View cells;
  ChangeList changes;
};

// kRestore writes the old bits over whatever is there.
enum class WriteMode : std::uint8_t { kForward, kBackward, kRestore };

// Sets the peak of each block of a grid that `cells` touch. They begin in the grid's first block.
struct PeakTask {
  View cells;
  kernels::BlockGrid grid;
  Address peaks = 0;
};

// Writes the codes of `cells` to `to`, packed. With no peaks, the cells are themselves peaks, and
// it writes their scales.
struct QuantizeTask {
  View cells;
  kernels::BlockGrid grid;
  kernels::Fp8Format format;
  Address peaks = 0;
  Address to = 0;
};

// Every kernel's one argument.
struct Launch {
  Address tasks = 0;
  Address results = 0;
  std::uint32_t count = 0;
  WriteMode mode = WriteMode::kForward;
};

enum class Kernel : std::uint8_t {
  kCopy,
  kScan,
  kList,
  kRank,
  kCode,
  kLocate,
  kStep,
  kPeaks,
  kQuantize,
  kWrite
};

inline constexpr std::uint32_t kBlockThreads = 256;

struct KernelShape {
  const char* name;
  std::uint32_t threads;
  std::uint32_t tasks_per_block;
  std::uint32_t shared_bytes;
};

inline constexpr std::size_t kKernelCount = 10;

constexpr KernelShape shape_of(Kernel kernel) {
  constexpr std::uint32_t kKiB = 1024;
  switch (kernel) {
    case Kernel::kCopy:
      return {"copy_cells", kBlockThreads, 1, 0};
    case Kernel::kScan:
      return {"scan_cells", kBlockThreads, 1, 17 * kKiB};
    case Kernel::kList:
      return {"list_changes", kBlockThreads, 1, 2 * kKiB};
    case Kernel::kRank:
      return {"rank_changes", kBlockThreads, 1, 62 * kKiB};
    case Kernel::kCode:
      return {"code_changes", 32, 32, 0};
    case Kernel::kLocate:
      return {"locate_changes", kBlockThreads, 1, 59 * kKiB};
    case Kernel::kStep:
      return {"step_changes", kBlockThreads, 1, 1 * kKiB};
    case Kernel::kPeaks:
      return {"find_peaks", kBlockThreads, 1, 0};
    case Kernel::kQuantize:
      return {"quantize_cells", kBlockThreads, 1, 0};
    case Kernel::kWrite:
      break;
  }
  return {"write_changes", kBlockThreads, 1, 0};
}

}  // namespace sparsesync::cuda
