#include "backend/cuda/transfers.h"

#include <new>

namespace sparsesync::cuda {

std::vector<Bytes> download_cells(Queue& queue, std::span<const View> views) {
  std::vector<Bytes> cells;
  cells.reserve(views.size());
  for (const View& view : views) {
    Address packed = view.address;
    if (!view.is_plain()) {
      packed = queue.reserve(bytes_in(view));
      const CopyTask task{view, packed_like(view, packed)};
      queue.run(Kernel::kCopy, std::span(&task, 1));
    }
    cells.push_back(queue.download<std::uint8_t>(packed, bytes_in(view)));
  }
  queue.wait();
  return cells;
}

ChangeList upload_changes(Queue& queue, const BlockPatch& patch, std::size_t cell_bytes) {
  return {queue.upload<std::uint32_t>(patch.positions), queue.upload<std::uint8_t>(patch.old_bits),
          queue.upload<std::uint8_t>(patch.new_bits),
          static_cast<std::uint32_t>(patch.old_bits.size() / cell_bytes)};
}

// The kernel sets the flag in pinned memory, so that no copy need follow it.
const std::uint32_t* start_writing(Queue& queue, Address tasks, std::size_t count, WriteMode mode) {
  const auto* is_foreign = new (queue.stage(sizeof(std::uint32_t)).data()) std::uint32_t(0);
  queue.launch(Kernel::kWrite,
               {tasks, address_of(is_foreign), static_cast<std::uint32_t>(count), mode});
  return is_foreign;
}

std::uint32_t write_changes(Queue& queue, std::span<const WriteTask> tasks, WriteMode mode) {
  const std::uint32_t* is_foreign = start_writing(queue, queue.upload(tasks), tasks.size(), mode);
  queue.wait();
  return *is_foreign;
}

}  // namespace sparsesync::cuda
