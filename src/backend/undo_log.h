#pragma once

#include <mutex>
#include <vector>

#include "backend/patch.h"
#include "backend/snapshot.h"
#include "base/spool.h"

namespace sparsesync {

// Moves a snapshot on over one delta, and can take it back. Each change is logged before it is
// written. The snapshot must outlive this.
class UndoLog {
 public:
  explicit UndoLog(Snapshot& snapshot) : snapshot_(snapshot), spool_(snapshot.folder()) {}

  [[nodiscard]] Snapshot& snapshot() const { return snapshot_; }

  void write(const BlockPatch& patch);  // Any thread may call.
  void write(Patch patch);
  void undo();

 private:
  Snapshot& snapshot_;
  std::mutex mutex_;
  Spool spool_;
  std::vector<SharedBytes> records_;
  std::vector<Patch> patches_;
};

}  // namespace sparsesync
