#pragma once

#include <span>
#include <vector>

#include "backend/cuda/geometry.h"
#include "backend/cuda/queue.h"

// Cells and changes on their way between the host, the workspace and the weights.
namespace sparsesync::cuda {

// About the most that should be staged at once, since a queue's pinned memory is never given back.
inline constexpr std::uint64_t kTransferBytes = 64 * limits::kMiB;

// The views' cells in row-major order, in the queue's staging. It waits.
std::vector<Bytes> download_cells(Queue& queue, std::span<const View> views);

// Into the workspace.
ChangeList upload_changes(Queue& queue, const BlockPatch& patch, std::size_t cell_bytes);

inline WriteMode mode_of(Direction direction) {
  return direction == Direction::kForward ? WriteMode::kForward : WriteMode::kBackward;
}

// Launches WriteTasks that are on the device. After a wait, the result is what Target::write
// returns.
const std::uint32_t* start_writing(Queue& queue, Address tasks, std::size_t count, WriteMode mode);
// The same for tasks on the host. It waits.
std::uint32_t write_changes(Queue& queue, std::span<const WriteTask> tasks, WriteMode mode);

}  // namespace sparsesync::cuda
