#pragma once

#include "backend/snapshot.h"
#include "delta/position.h"
#include "stream/client.h"

namespace sparsesync {

// The blocks of the cuts that a rank needs beyond its own weights: those that it holds only a part
// of, and all of each tensor that is in `whole`. They ascend, and do not overlap.
std::vector<Part> blocks_to_copy(const TensorMap& live, const CutSums& sums,
                                 const std::vector<std::size_t>& whole);

// A rank's own copy of a few blocks, which it keeps at a version as a mirror keeps a whole model.
class PrivateCopy {
 public:
  // It is in nameless files if there is a folder, and otherwise in memory.
  explicit PrivateCopy(std::optional<fs::path> folder) : folder_(std::move(folder)) {}

  // Brings just these blocks to the version, and verifies them. Null if there are none.
  std::shared_ptr<const LocalCopy> pull(const std::vector<Part>& blocks, StreamClient& client,
                                        const ManifestPtr& version, bool is_retry,
                                        CallContext& context);
  // Whether what an earlier pull() returned holds the version now.
  [[nodiscard]] bool is_at(const LocalCopy& pulled, const Manifest& version) const {
    return position_ && position_->is_at(version) && pulled.source.get() == &cells_->arrays();
  }
  void clear();

 private:
  void hold(const std::vector<Part>& blocks, const std::shared_ptr<const Schema>& schema);

  std::optional<fs::path> folder_;
  std::shared_ptr<const Schema> schema_;
  std::vector<Part> blocks_;
  std::shared_ptr<Snapshot> cells_;
  std::optional<Position> position_;
};

}  // namespace sparsesync
