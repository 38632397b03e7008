#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "sparsesync/weights.h"

namespace sparsesync {

// The name without what DDP, FSDP, torch.compile and activation checkpointing add to it. Readers
// refuse a stored name that this would change, so the list is part of format 1 and cannot grow.
std::string checkpoint_name(std::string_view name);

struct TensorSpec {
  std::string name;
  DType dtype = DType::kBF16;
  Shape shape;

  friend bool operator==(const TensorSpec&, const TensorSpec&) = default;
};

[[nodiscard]] inline bool are_alike(const TensorSpec& a, const TensorSpec& b) {
  return a.dtype == b.dtype && a.shape == b.shape;
}

// Names, dtypes and shapes, sorted by name. Elsewhere a tensor is its index here.
class Schema {
 public:
  Schema() = default;
  // The tensors are valid, and strictly ascending by name.
  explicit Schema(std::vector<TensorSpec> tensors);
  // Throws MismatchError if two names map to one, or shards of a tensor disagree.
  static Schema of(const std::vector<ShardInfo>& shards);

  [[nodiscard]] std::size_t size() const { return tensors_.size(); }
  [[nodiscard]] const TensorSpec& operator[](std::size_t tensor) const { return tensors_[tensor]; }
  [[nodiscard]] const std::vector<TensorSpec>& tensors() const { return tensors_; }
  [[nodiscard]] std::optional<std::size_t> find(std::string_view name) const;
  [[nodiscard]] Shape cells(std::size_t tensor) const;
  [[nodiscard]] std::vector<std::string> names(const std::vector<std::size_t>& tensors) const;
  [[nodiscard]] std::vector<std::size_t> all() const;
  // One whole shard for each tensor.
  [[nodiscard]] std::vector<ShardInfo> whole_shards() const;

  [[nodiscard]] std::uint64_t dense_bytes() const { return dense_bytes_; }
  [[nodiscard]] std::uint64_t total_cells() const { return total_cells_; }

  friend bool operator==(const Schema&, const Schema&) = default;

 private:
  std::vector<TensorSpec> tensors_;
  std::uint64_t dense_bytes_ = 0;
  std::uint64_t total_cells_ = 0;
};

std::uint64_t bytes_in(std::span<const ShardInfo> shards);

// Lets weights that have several sets of names go by the schema's.
void choose_names(Source& weights, const Schema& schema);

// Throws MismatchError unless two shards agree on their tensor.
void require_same_tensor(const ShardInfo& first, const ShardInfo& second);
void require_tensor_count(std::uint64_t count);
[[noreturn]] void fail_name_clash(std::string_view first, std::string_view second);

// Lets them show every tensor that they can, such as those of all the files in a folder.
inline void choose_all_names(Source& weights) {
  weights.choose_names([](std::string_view /*name*/) { return true; });
}

}  // namespace sparsesync
