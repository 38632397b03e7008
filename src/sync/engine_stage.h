#pragma once

#include "sync/host_mirror.h"
#include "sync/loader.h"

namespace sparsesync {

// What stage.h does, for a Target that is also a Loader. Each rank works alone: whole tensors are
// checked by their digests, and parts against a mirror that has been checked so.
class EngineStager {
 public:
  // All three must outlive this, and the updates that it stages.
  EngineStager(Target& weights, Loader& loader, HostMirror& mirror)
      : weights_(weights), loader_(loader), mirror_(mirror) {}

  // The options' with_copy must verify the mirror.
  StagedVersion stage(Courier& courier, const ManifestPtr& target, StageOptions options,
                      const Work& shared);
  void check_holding(const StageOptions& options, const Work& shared);

 private:
  std::optional<std::vector<std::string>> reloaded(const Schema& schema);
  StagedVersion stage_trace(Holding result, const StageOptions& options, int threads);
  [[nodiscard]] std::shared_ptr<const Base> open_copy(std::shared_ptr<const Schema> schema) const;

  Target& weights_;
  Loader& loader_;
  HostMirror& mirror_;
  std::shared_ptr<const Schema> traced_;
};

}  // namespace sparsesync
