#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "format/records.h"
#include "sparsesync/weights.h"

namespace sparsesync {

enum class Trait : std::uint8_t {
  kOwn,         // The model has the tensor.
  kExact,       // It declares that it keeps the tensor in FP32, whatever dtype it is loaded in.
  kWide,        // It has 16 bits, and its loader gave it the tensor in FP32, declared or not.
  kUnused,      // It has no such tensor, and its loader drops one without harm.
  kOptional,    // It has the tensor, and its loader accepts a checkpoint without it.
  kRearranged,  // Saving does more to the tensor than a view can show, so it goes as in memory.
};

// A Source that is also one of these can say what a Hugging Face model knows of itself.
class ModelFacts {
 public:
  virtual ~ModelFacts() = default;

  [[nodiscard]] virtual bool is_model() const = 0;
  [[nodiscard]] virtual bool has_trait(const std::string& name, Trait trait) const = 0;
  // The shards' names for a tensor that the model has under this name in memory.
  [[nodiscard]] virtual std::vector<std::string> shard_names(const std::string& name) const = 0;
  // What save_pretrained would write beside the weights.
  [[nodiscard]] virtual SideFiles config_files() const = 0;
};

// Null unless the weights are such a model.
inline const ModelFacts* facts_of(const Source& weights) {
  const auto* facts = dynamic_cast<const ModelFacts*>(&weights);
  return facts != nullptr && facts->is_model() ? facts : nullptr;
}

inline bool has_trait(const Source& weights, const std::string& name, Trait trait) {
  const ModelFacts* facts = facts_of(weights);
  return facts != nullptr && facts->has_trait(name, trait);
}

// Throws MismatchError if one of these tensors of the weights is Trait::kRearranged.
void require_as_saved(const Source& weights, std::span<const std::string> names,
                      std::string_view remedy);

}  // namespace sparsesync
