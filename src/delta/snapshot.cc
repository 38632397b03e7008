#include "delta/snapshot.h"

#include "tensor/patch.h"

namespace sparsesync {

Snapshot::Snapshot(Source& source, SurveyOptions options, const std::optional<fs::path>& folder,
                   Work& work, bool prefers_devices)
    : folder_(folder), share_(share_of(work.team)), copy_(folder, prefers_devices) {
  options.copy_to = this;
  lay_out(copy_.arrays(), survey(source, work, options), share_);
  slots_.clear();
}

std::size_t Snapshot::admit(const TensorSpec& tensor, const Box& block, cuda::Device* device) {
  if (share_ == Share::kPart) return copy_.admit(tensor, block, device);
  const Box whole = whole_box(cell_shape(tensor.dtype, tensor.shape));
  const auto earlier = slots_.find(tensor.name);
  if (earlier == slots_.end()) return slots_[tensor.name] = copy_.admit(tensor, whole, device);
  require_same_tensor(copy_.arrays().shards()[earlier->second],
                      {tensor.name, tensor.dtype, tensor.shape, whole, true});
  return earlier->second;
}

void Snapshot::overwrite(std::size_t slot, const Box& box, Bytes cells) {
  copy_.overwrite(slot, box, cells);
}

void SnapshotStep::bring_near(const Source& weights, std::span<const Part> parts) {
  for (const Part& part : parts) {
    cuda::Device* const device = device_of(weights, part.shard);
    if (device == nullptr || part.is_replica) continue;
    const std::optional<std::size_t> slot = snapshot_.layout().shard_with(part.tensor, part.box);
    if (slot) snapshot_.copy_.bring_near(*slot, *device);
  }
}

void SnapshotStep::advance(const BlockPatch& patch) {
  Buffer record;
  record.reserve(memory_bytes(patch));
  put_patch(record, patch);
  {
    const std::lock_guard lock(mutex_);
    records_.push_back(spool_.keep(std::move(record)));
  }
  snapshot_.weights().write({&patch, 1}, Direction::kForward);
}

void SnapshotStep::advance(Patch patch) {
  ThreadPool alone(1);
  patch.lay_out(snapshot_.weights());
  patches_.emplace_back(std::move(patch)).write(snapshot_.weights(), Direction::kForward, alone);
}

void SnapshotStep::undo() {
  ThreadPool alone(1);
  for (auto patch = patches_.rbegin(); patch != patches_.rend(); ++patch) {
    patch->write(snapshot_.weights(), Direction::kBackward, alone);
  }
  for (auto record = records_.rbegin(); record != records_.rend(); ++record) {
    WireReader reader(record->bytes, "the snapshot's undo log");
    const BlockPatch patch = take_patch(reader, snapshot_.weights().shards());
    snapshot_.weights().write({&patch, 1}, Direction::kBackward);
  }
}

}  // namespace sparsesync
