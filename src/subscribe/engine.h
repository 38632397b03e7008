#pragma once

#include "delta/position.h"
#include "mirror/mirror_sync.h"
#include "subscribe/loader.h"

namespace sparsesync {

// What an engine's own loader must do in a commit, after the patch.
struct EngineLoad {
  // The tensors to load while it is watched. Absent if it only loads those that it always must.
  std::optional<std::vector<std::string>> traced;
  bool is_subset = false;
};

// A Target that is also a Loader, and what is known of where its loader puts the tensors.
class Engine {
 public:
  // All three must outlive this.
  Engine(Target& weights, Loader& loader, MirrorSync& mirror)
      : weights_(weights), loader_(loader), mirror_(mirror) {}

  [[nodiscard]] bool has_traced(const Schema& schema) const {
    return traced_ && *traced_ == schema;
  }
  // Refreshes the weights, and returns the tensors that only the loader can write. Absent if it
  // must be traced first.
  std::optional<std::vector<std::string>> reloaded(const Schema& schema);

  // The mirror must be held at the position, to which a trace adds its partial digests.
  void load(const EngineLoad& load, Position& position, int threads);

 private:
  Target& weights_;
  Loader& loader_;
  MirrorSync& mirror_;
  std::shared_ptr<const Schema> traced_;
};

}  // namespace sparsesync
