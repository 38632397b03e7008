#include "backend/undo_log.h"

#include "tensor/patch.h"

namespace sparsesync {

void UndoLog::write(const BlockPatch& patch) {
  Buffer record;
  record.reserve(memory_bytes(patch));
  put_patch(record, patch);
  {
    const std::lock_guard lock(mutex_);
    records_.push_back(spool_.keep(std::move(record)));
  }
  snapshot_.arrays().write({&patch, 1}, Direction::kForward);
}

void UndoLog::write(Patch patch) {
  ThreadPool alone(1);
  patch.lay_out(snapshot_.arrays());
  patches_.emplace_back(std::move(patch)).write(snapshot_.arrays(), Direction::kForward, alone);
}

void UndoLog::undo() {
  ThreadPool alone(1);
  for (auto patch = patches_.rbegin(); patch != patches_.rend(); ++patch) {
    patch->write(snapshot_.arrays(), Direction::kBackward, alone);
  }
  for (auto record = records_.rbegin(); record != records_.rend(); ++record) {
    WireReader reader(record->bytes, "the snapshot's undo log");
    const BlockPatch patch = take_patch(reader, snapshot_.arrays().shards());
    snapshot_.arrays().write({&patch, 1}, Direction::kBackward);
  }
}

}  // namespace sparsesync
