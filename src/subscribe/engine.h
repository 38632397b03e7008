#pragma once

#include "delta/position.h"

#include "subscribe/loader.h"

namespace sparsesync {

// What an engine's own loader must do in a commit, after the patch.
struct EngineLoad {
  // The tensors to load while it is watched. Absent if it only loads those that it always must.
  std::optional<std::vector<std::string>> traced;
  bool is_subset = false;
  std::shared_ptr<const CutSums>
      sums;                          // Those of the version, if they spare a trace some downloads.
  std::vector<std::string> changed;  // Among the tensors that it always must load.
};

// A Target that is also a Loader, and what is known of where its loader puts the tensors.
class Engine {
 public:
  // Both must outlive this.
  Engine(Target& weights, Loader& loader) : weights_(weights), loader_(loader) {}

  [[nodiscard]] bool has_traced(const Schema& schema) const {
    return traced_ && *traced_ == schema;
  }
  // Refreshes the weights, and returns the tensors that only the loader can write. Absent if it
  // must be traced first.
  std::optional<std::vector<std::string>> reloaded(const Schema& schema);

  // The tensors that it then reads, ascending.
  std::vector<std::size_t> read_by_reload(const Schema& schema);
  // A trace adds its partial digests to the position.
  void load(const EngineLoad& load, const std::shared_ptr<TensorReader>& tensors,
            Position& position, int threads);

 private:
  Target& weights_;
  Loader& loader_;

  std::shared_ptr<const Schema> traced_;
};

}  // namespace sparsesync
