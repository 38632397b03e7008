#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "backend/private_copy.h"
#include "base/spool.h"
#include "delta/edition.h"

namespace sparsesync {

// A private copy of weights, in memory, in mapped, nameless files, or on their devices.
class Snapshot final : public Edition, public Sink {
 public:
  // Collective. Reads `source` once. A lone rank keeps whole tensors, so that its shards may be cut
  // differently the next time. `folder` and `prefers_devices` are a PrivateCopy's.
  Snapshot(Source& source, SurveyOptions options, const std::optional<fs::path>& folder, Work& work,
           bool prefers_devices = false);

  [[nodiscard]] Target& weights() override { return copy_.arrays(); }
  bool take_lack_of_room() { return copy_.take_lack_of_room(); }

  std::size_t admit(const TensorSpec& tensor, const Box& block, cuda::Device* device) override;
  void overwrite(std::size_t slot, const Box& box, Bytes cells) override;
  [[nodiscard]] const Source* slots() const override { return copy_.slots(); }

 private:
  friend class SnapshotStep;

  std::optional<fs::path> folder_;
  Share share_;
  std::map<std::string, std::size_t> slots_;
  PrivateCopy copy_;
};

// Moves a snapshot on over one delta, and can take it back. Each change is logged before it is
// written. The snapshot must outlive this.
class SnapshotStep final : public Baseline {
 public:
  explicit SnapshotStep(Snapshot& snapshot) : snapshot_(snapshot), spool_(snapshot.folder_) {}

  // Comes before the parts are encoded.
  void bring_near(const Source& weights, std::span<const Part> parts);
  void advance(const BlockPatch& patch) override;
  void advance(Patch patch) override;
  void undo();

 private:
  Snapshot& snapshot_;
  std::mutex mutex_;
  Spool spool_;
  std::vector<SharedBytes> records_;
  std::vector<Patch> patches_;
};

}  // namespace sparsesync
