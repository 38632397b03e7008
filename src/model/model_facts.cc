#include "model/model_facts.h"

#include "base/fail.h"

namespace sparsesync {

void require_as_saved(const Source& weights, std::span<const std::string> names,
                      std::string_view remedy) {
  std::vector<std::string> rearranged;
  const ModelFacts* facts = facts_of(weights);
  for (const std::string& name : names) {
    if (facts != nullptr && facts->has_trait(name, Trait::kRearranged)) rearranged.push_back(name);
  }
  if (rearranged.empty()) return;
  fail<MismatchError>(
      "transformers rearranges {} as it loads them, so they cannot be matched with a checkpoint's "
      "tensors in place. {}",
      quote_some(rearranged), remedy);
}

}  // namespace sparsesync
