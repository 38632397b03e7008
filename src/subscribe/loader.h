#pragma once

#include <optional>
#include <string>
#include <vector>

#include "subscribe/tensor_reader.h"

namespace sparsesync {

// The other half of a Target that is an engine. Its shards are the blocks that may be patched in
// place, and only the engine's own loader can write the rest.
class Loader {
 public:
  virtual ~Loader() = default;

  // The tensors that need the loader, as of the last refresh(). Absent if it must be traced.
  virtual std::optional<std::vector<std::string>> reloaded() = 0;

  // Loads the tensors, and learns where they go. Unless `is_subset`, they must fill the engine.
  virtual void trace(const std::shared_ptr<TensorReader>& tensors,
                     const std::vector<std::string>& names, bool is_subset) = 0;
  // Ends a trace. These tensors turned out not to be where it said.
  virtual void confirm_all_but(const std::vector<std::string>& names) = 0;
  // What reloaded() lists, and what belongs with it.
  virtual std::vector<std::string> read_by_reload() = 0;
  // Loads at least those of them that have changed.
  virtual void reload(const std::shared_ptr<TensorReader>& tensors,
                      const std::vector<std::string>& changed) = 0;
};

}  // namespace sparsesync
