#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "tensor/schema.h"

namespace sparsesync {

// What Hugging Face's libraries and the quantizers mean by a tensor's name.

// "a.b" for "a.b.weight".
std::string_view module_of(std::string_view name);
// Rounding one would change every value that it scales.
[[nodiscard]] bool is_scale(const ShardInfo& tensor, const std::vector<ShardInfo>& others);
// One that goes with a weight, and not with activations.
[[nodiscard]] bool is_weight_scale(const ShardInfo& tensor, const std::vector<ShardInfo>& others);
// Such a bias picks experts by differences that 16 bits lose.
[[nodiscard]] bool is_router_bias(std::string_view name);
// An embedding of tokens or a head, which may be tied to another or have rows of padding.
[[nodiscard]] bool is_vocabulary(const TensorSpec& tensor);
// A tensor that older checkpoints lack, and that no inference reads.
[[nodiscard]] bool is_training_only(std::string_view name);

// Finds a schema's names for tensors that are spelt otherwise, in the ways that from_pretrained
// bridges: with or without the model's prefix, and in an older style.
class NameBridge {
 public:
  // The schema must outlive this.
  explicit NameBridge(const Schema& schema) : schema_(schema) {}

  // Comes before any of these shards is looked for.
  void learn(const std::vector<ShardInfo>& shards);
  // Absent if no name fits that is still free.
  std::optional<std::size_t> find(const ShardInfo& shard);
  // Empty unless a prefix is added or dropped.
  [[nodiscard]] std::string prefix() const {
    return change_ ? change_->first + change_->second : "";
  }

 private:
  using Change = std::pair<std::string, std::string>;  // What is dropped, or else what is added.

  [[nodiscard]] std::optional<std::size_t> search(const std::string& name,
                                                  const Change& change) const;
  void choose_change(const std::set<std::string>& unknown);

  const Schema& schema_;
  std::optional<Change> change_;
  std::size_t known_ = 0;  // The names that need no change.
  std::map<std::string, std::size_t> bridged_;
  std::vector<bool> is_claimed_ = std::vector<bool>(schema_.size());
};

// The shards, with the schema's names for those that a bridge finds.
std::vector<ShardInfo> with_names_of(const Schema& schema, std::vector<ShardInfo> shards);

}  // namespace sparsesync
