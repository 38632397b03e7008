#pragma once

#include "backend/cuda/kernels/compare.h"
#include "backend/cuda/kernels/decode.h"
#include "backend/cuda/kernels/encode.h"
#include "backend/cuda/kernels/quantize.h"
#include "backend/cuda/kernels/write.h"

// The kernels. Each takes tasks of any dtype, so that one launch serves a whole model.
namespace sparsesync::cuda {

#define SPARSESYNC_KERNEL(name, kernel, blocks) \
  extern "C" __global__ void __launch_bounds__(shape_of(kernel).threads, blocks) name(Launch launch)

SPARSESYNC_KERNEL(copy_cells, Kernel::kCopy, 4) {
  const auto& task = at<CopyTask>(launch.tasks, blockIdx.x);
  with_cell(task.to.cell_bytes(), [&](auto cell) { copy<decltype(cell)>(task); });
}

SPARSESYNC_KERNEL(scan_cells, Kernel::kScan, 2) {
  const auto& task = at<ScanTask>(launch.tasks, blockIdx.x);
  auto& result = at<Scanned>(launch.results, blockIdx.x);
  with_cell(task.after.cell_bytes(), [&](auto cell) { scan<decltype(cell)>(task, result); });
}

SPARSESYNC_KERNEL(list_changes, Kernel::kList, 4) {
  const auto& task = at<ListTask>(launch.tasks, blockIdx.x);
  const auto& scanned = at<ScanTask>(task.scan);
  auto& result = at<SumLanes>(launch.results, blockIdx.x);
  with_cell(scanned.after.cell_bytes(),
            [&](auto cell) { list<decltype(cell)>(scanned, task.changes, result); });
}

SPARSESYNC_KERNEL(rank_changes, Kernel::kRank, 2) {
  const auto& task = at<EncodeTask>(launch.tasks, blockIdx.x);
  with_coded_cell(task.format.bytes,
                  [&](auto cell) { Ranker<decltype(cell)>(task, at<ListTask>(task.list)).run(); });
}

SPARSESYNC_KERNEL(code_changes, Kernel::kCode, 8) {
  const std::uint32_t index = blockIdx.x * shape_of(Kernel::kCode).tasks_per_block + threadIdx.x;
  if (index >= launch.count) return;
  at<std::uint32_t>(launch.results, index) = Coder(at<EncodeTask>(launch.tasks, index)).run();
}

SPARSESYNC_KERNEL(locate_changes, Kernel::kLocate, 2) {
  const auto& task = at<DecodeTask>(launch.tasks, blockIdx.x);
  auto& result = at<std::uint32_t>(launch.results, blockIdx.x);
  with_coded_cell(task.format.bytes, [&](auto cell) { locate<decltype(cell)>(task, result); });
}

SPARSESYNC_KERNEL(step_changes, Kernel::kStep, 4) {
  const auto& task = at<StepTask>(launch.tasks, blockIdx.x);
  const auto& decode = at<DecodeTask>(task.decode);
  auto& result = at<Stepped>(launch.results, blockIdx.x);
  with_coded_cell(decode.format.bytes,
                  [&](auto cell) { step<decltype(cell)>(decode, task.changes, result); });
}

SPARSESYNC_KERNEL(find_peaks, Kernel::kPeaks, 4) {
  set_peaks(at<PeakTask>(launch.tasks, blockIdx.x));
}

SPARSESYNC_KERNEL(quantize_cells, Kernel::kQuantize, 4) {
  const auto& task = at<QuantizeTask>(launch.tasks, blockIdx.x);
  task.peaks != 0 ? write_codes(task) : write_scales(task);
}

SPARSESYNC_KERNEL(write_changes, Kernel::kWrite, 8) {
  const auto& task = at<WriteTask>(launch.tasks, blockIdx.x);
  with_cell(task.cells.cell_bytes(),
            [&](auto cell) { write<decltype(cell)>(task, launch.mode, launch.results); });
}

}  // namespace sparsesync::cuda
