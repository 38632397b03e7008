#include "backend/cuda/inputs.h"

#include <algorithm>
#include <mutex>

#include "backend/change_log.h"
#include "backend/cuda/transfers.h"
#include "backend/host/reading.h"
#include "base/thread_scratch.h"

namespace sparsesync::cuda {

Operand::Operand(const Device& device, const Source& from, std::size_t number, DType as)
    : source(from), shard(number), dtype(as), residence(residence_of(from, number)) {
  if (residence && residence->device != &device) residence.reset();
  if (!residence) return;
  cells.emplace(*residence, source.shards()[shard],
                residence->quantized != nullptr ? DType::kBF16 : dtype);
}

View Inputs::view(const Operand& operand, std::size_t tensor, const TileRegion& place) {
  if (!operand.residence) {
    return from_host(place.chunk, cell_bytes(operand.dtype),
                     [&source = operand.source, shard = operand.shard, dtype = operand.dtype,
                      region = place.chunk](Buffer& scratch) {
                       return read_as(source, shard, region.box(), dtype, scratch);
                     });
  }
  const ChangeLog* rewound = operand.residence->rewound;
  if (rewound != nullptr && !rewound->entries(tensor, place.tile).empty()) {
    return copy(operand, rewound, tensor, place);
  }
  queue_.follow(operand.residence->stream);
  const View cells = operand.cells->view(place.chunk);
  const QuantizedCells* quantized = operand.residence->quantized;
  if (quantized == nullptr) return cells;
  const std::size_t width = cell_bytes(operand.dtype);
  QuantizeTask& task =
      quantizations_.emplace_back(QuantizeTask{cells,
                                               {},
                                               quantized->how.format,
                                               address_of(quantized->peaks),
                                               queue_.reserve(cells.cells * width)});
  if (task.peaks != 0) task.grid = quantized->how.locate(place.chunk.box(), quantized->blocks);
  return Strided(task.to, place.chunk, width).view(place.chunk);
}

View Inputs::copy(const Operand& operand, const ChangeLog* rewound, std::size_t tensor,
                  const TileRegion& place) {
  View cells;
  if (operand.residence) {
    queue_.follow(operand.residence->stream);
    const View from = operand.cells->view(place.chunk);
    cells = packed_like(from, queue_.reserve(bytes_in(from)));
    add_copy(from, cells);
  } else {
    cells = view(operand, tensor, place);
  }
  if (rewound != nullptr) take_back(cells, *rewound, tensor, place);
  return cells;
}

void Inputs::take_back(const View& cells, const ChangeLog& log, std::size_t tensor,
                       const TileRegion& place) {
  const std::span<const ChunkPatch> entries = log.entries(tensor, place.tile);
  std::size_t round = 0;
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
    const auto* on_device = std::get_if<DevicePatch>(&*entry);
    const auto* on_host = std::get_if<BlockPatch>(&*entry);
    if ((on_device != nullptr ? on_device->region : Region(on_host->box)) != place.chunk) continue;
    if (round == restorations_.size()) restorations_.emplace_back();
    WriteTask& task = restorations_[round++].emplace_back(WriteTask{cells});
    if (on_host != nullptr) {
      task.changes = upload_changes(queue_, *on_host, cells.cell_bytes());
    } else if (&on_device->memory->device != &queue_.device()) {
      task.changes = upload_changes(queue_, download_patch(*on_device), cells.cell_bytes());
    } else {
      task.changes = on_device->changes;
    }
  }
}

View Inputs::from_host(const Region& region, std::size_t cell_bytes, HostRead read) {
  const std::uint64_t bytes = region.cells() * cell_bytes;
  host_bytes_ += bytes;
  uploads_.push_back(
      {Strided(queue_.reserve(bytes), region, cell_bytes).view(region), std::move(read)});
  return uploads_.back().to;
}

// Cells that are read in place, as a snapshot's are, go to the device from there.
void Inputs::flush_uploads(ThreadPool& pool) {
  std::vector<Bytes> cells(uploads_.size());
  std::mutex mutex;
  pool.run(uploads_.size(), [&](std::size_t i) {
    thread_local auto& scratch = make_thread_scratch<Buffer>();
    cells[i] = uploads_[i].read(scratch);
    if (cells[i].empty() ||
        address_of(cells[i].data()) - address_of(scratch.data()) >= scratch.size()) {
      return;
    }
    std::unique_lock lock(mutex);
    const std::span<std::uint8_t> staged = queue_.stage(cells[i].size());
    lock.unlock();
    std::ranges::copy(cells[i], staged.begin());
    cells[i] = staged;
  });
  for (std::size_t i = 0; i < cells.size(); ++i) queue_.copy_in(uploads_[i].to.address, cells[i]);
  uploads_.clear();
  host_bytes_ = 0;
}

void Inputs::flush(ThreadPool& pool) {
  flush_uploads(pool);
  queue_.run<QuantizeTask>(Kernel::kQuantize, std::exchange(quantizations_, {}));
  queue_.run<CopyTask>(Kernel::kCopy, copies_);
  copies_.clear();
  for (const std::vector<WriteTask>& round : restorations_) {
    start_writing(queue_, queue_.upload<WriteTask>(round), round.size(), WriteMode::kRestore);
  }
  restorations_.clear();
}

}  // namespace sparsesync::cuda
