#include "delta/snapshot.h"

#include "base/folder.h"
#include "base/memory.h"
#include "tensor/patch.h"

namespace sparsesync {

Snapshot::Snapshot(Source& source, SurveyOptions options, std::optional<fs::path> folder,
                   Work& work)
    : folder_(std::move(folder)), share_(share_of(work.team)) {
  options.copy_to = this;
  lay_out(arrays_, survey(source, work, options), share_);
  slots_.clear();
}

std::size_t Snapshot::admit(const TensorSpec& tensor, const Box& block) {
  ShardInfo info{tensor.name, tensor.dtype, tensor.shape, block, true};
  const std::size_t slot = arrays_.shards().size();
  if (share_ == Share::kWhole) {
    info.box = whole_box(cell_shape(tensor.dtype, tensor.shape));
    const std::size_t earlier = slots_.emplace(tensor.name, slot).first->second;
    if (earlier != slot) {
      require_same_tensor(arrays_.shards()[earlier], info);
      return earlier;
    }
  }
  std::uint8_t* memory = allocate(volume(info.box.extent) * cell_bytes(tensor.dtype));
  arrays_.add(std::move(info), memory);
  return slot;
}

void Snapshot::overwrite(std::size_t slot, const Box& box, Bytes cells) {
  arrays_.overwrite(slot, box, cells);
}

// Small tensors share segments, which grow with the snapshot so that there are few of them.
std::uint8_t* Snapshot::allocate(std::uint64_t bytes) {
  constexpr std::uint64_t kAlignment = 64;
  bytes = divide_up(bytes, kAlignment) * kAlignment;
  allocated_bytes_ += bytes;
  if (bytes > free_.size()) {
    const std::uint64_t shared_bytes = std::min(allocated_bytes_, 32 * limits::kMiB);
    const std::uint64_t segment_bytes = bytes > 4 * limits::kMiB ? bytes : shared_bytes;
    if (folder_) make_folders(*folder_);
    segments_.push_back(folder_ ? File::temporary(folder_).map_for_writing(segment_bytes)
                                : allocate_pages(segment_bytes));
    if (segment_bytes == bytes) return segments_.back().get();
    free_ = {segments_.back().get(), segment_bytes};
  }
  std::uint8_t* start = free_.data();
  free_ = free_.subspan(bytes);
  return start;
}

void Snapshot::patch(const Chunk& chunk, const ChangeScan& scan, Bytes new_cells, UndoLog& log) {
  BlockPatch patch = make_patch(scan, new_cells);
  patch.shard = layout().shard_with(chunk.tensor, chunk.box).value();
  patch.box = chunk.box;
  Buffer record;
  record.reserve(memory_bytes(patch));
  put_patch(record, patch);
  {
    const std::lock_guard lock(log.mutex);
    log.records.push_back(log.spool.keep(std::move(record)));
  }
  arrays_.write({&patch, 1}, Direction::kForward);
}

void Snapshot::undo(const UndoLog& log) {
  for (auto record = log.records.rbegin(); record != log.records.rend(); ++record) {
    WireReader reader(record->bytes, "the snapshot's undo log");
    const BlockPatch patch = take_patch(reader, arrays_.shards());
    arrays_.write({&patch, 1}, Direction::kBackward);
  }
}

}  // namespace sparsesync
