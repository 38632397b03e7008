#include "tensor/schema.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "base/bounds.h"
#include "base/fail.h"
#include "tensor/box.h"
#include "tensor/dtype.h"

namespace sparsesync {

std::string checkpoint_name(std::string_view name) {
  std::string plain;
  for (std::size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.')) {
    const std::string_view part = name.substr(0, dot);
    // DDP wraps only the root, and a model may well have a child called "module".
    const bool is_wrapper = part == "_orig_mod" || part == "_checkpoint_wrapped_module" ||
                            part == "_fsdp_wrapped_module" || (part == "module" && plain.empty());
    if (!is_wrapper) plain += name.substr(0, dot + 1);
    name.remove_prefix(dot + 1);
  }
  return plain += name;
}

Schema::Schema(std::vector<TensorSpec> tensors) : tensors_(std::move(tensors)) {
  require_tensor_count(tensors_.size());
  for (const TensorSpec& tensor : tensors_) {
    const std::uint64_t bytes = tensor_bytes(tensor.dtype, tensor.shape);
    dense_bytes_ += bytes;
    total_cells_ += bytes / cell_bytes(tensor.dtype);
  }
}

Schema Schema::of(const std::vector<ShardInfo>& shards) {
  std::map<std::string, const ShardInfo*> by_name;
  for (const ShardInfo& shard : shards) {
    require_valid_tensor(shard.name, shard.dtype, shard.shape);
    require_same_tensor(*by_name.emplace(checkpoint_name(shard.name), &shard).first->second, shard);
  }
  std::vector<TensorSpec> tensors;
  tensors.reserve(by_name.size());
  for (const auto& [name, shard] : by_name) tensors.push_back({name, shard->dtype, shard->shape});
  return Schema(std::move(tensors));
}

std::optional<std::size_t> Schema::find(std::string_view name) const {
  const auto found = std::partition_point(tensors_.begin(), tensors_.end(),
                                          [&](const TensorSpec& spec) { return spec.name < name; });
  if (found == tensors_.end() || found->name != name) return std::nullopt;
  return static_cast<std::size_t>(found - tensors_.begin());
}

Shape Schema::cells(std::size_t tensor) const {
  return cell_shape(tensors_[tensor].dtype, tensors_[tensor].shape);
}

std::vector<std::string> Schema::names(const std::vector<std::size_t>& tensors) const {
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const std::size_t tensor : tensors) names.push_back(tensors_[tensor].name);
  return names;
}

std::vector<std::size_t> Schema::all() const {
  std::vector<std::size_t> tensors(size());
  std::iota(tensors.begin(), tensors.end(), 0);
  return tensors;
}

std::vector<ShardInfo> Schema::whole_shards() const {
  std::vector<ShardInfo> shards;
  shards.reserve(size());
  for (const TensorSpec& spec : tensors_) {
    shards.push_back(
        {spec.name, spec.dtype, spec.shape, whole_box(cell_shape(spec.dtype, spec.shape))});
  }
  return shards;
}

std::uint64_t bytes_in(std::span<const ShardInfo> shards) {
  std::uint64_t bytes = 0;
  for (const ShardInfo& shard : shards) bytes += volume(shard.box.extent) * cell_bytes(shard.dtype);
  return bytes;
}

void choose_names(Source& weights, const Schema& schema) {
  weights.choose_names(
      [&](std::string_view name) { return schema.find(checkpoint_name(name)).has_value(); });
}

void require_same_tensor(const ShardInfo& first, const ShardInfo& second) {
  if (first.name != second.name) fail_name_clash(first.name, second.name);
  if (first.dtype != second.dtype || first.shape != second.shape) {
    fail<MismatchError>("tensor {} is given as both {} and {}. Its shards must agree.",
                        quote(first.name), describe(first.dtype, first.shape),
                        describe(second.dtype, second.shape));
  }
}

void require_tensor_count(std::uint64_t count) {
  if (count > limits::kTensors) {
    fail<UnsupportedError>("there are {} tensors, above the limit of {}. Use several streams.",
                           count, limits::kTensors);
  }
}

void fail_name_clash(std::string_view first, std::string_view second) {
  fail<MismatchError>("{} and {} are both {} without their wrapper prefixes. Rename one.",
                      quote(first), quote(second), quote(checkpoint_name(first)));
}

}  // namespace sparsesync
