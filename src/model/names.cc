#include "model/names.h"

#include <algorithm>
#include <array>

#include "base/number.h"
#include "model/roles.h"
#include "tensor/matching.h"

namespace sparsesync {
namespace {

std::string_view last_piece(std::string_view name) {
  return name.substr(name.rfind('.') + 1);
}

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

// The name itself, and then its older or newer spelling if it has one.
std::vector<std::string> spellings_of(const std::string& name) {
  static constexpr std::array<std::array<std::string_view, 2>, 4> kEndings = {{
      {"LayerNorm.gamma", "LayerNorm.weight"},
      {"LayerNorm.beta", "LayerNorm.bias"},
      {".weight_g", ".parametrizations.weight.original0"},
      {".weight_v", ".parametrizations.weight.original1"},
  }};
  std::vector<std::string> spellings = {name};
  for (const auto& endings : kEndings) {
    for (std::size_t i = 0; i < 2; ++i) {
      if (!name.ends_with(endings[i])) continue;
      spellings.push_back(name.substr(0, name.size() - endings[i].size()).append(endings[1 - i]));
    }
  }
  return spellings;
}

// Empty if the name has only one piece, or begins with a layer's number.
std::string prefix_of(const std::string& name) {
  const std::size_t dot = name.find('.');
  return dot == std::string::npos || parse_number(name.substr(0, dot)) ? ""
                                                                       : name.substr(0, dot + 1);
}

}  // namespace

std::string_view module_of(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

bool is_scale(const ShardInfo& tensor, const std::vector<ShardInfo>& others) {
  const std::string_view last = last_piece(tensor.name);
  if (last.ends_with("_scale_inv") || last.ends_with("_global_scale") ||
      last.ends_with("_proj_scale") || last.starts_with("weight_scale") ||
      last.starts_with("_weight_scale") || last.ends_with("absmax") ||
      last.ends_with("quant_map") ||
      is_one_of(last, {"input_scale", "activation_scale", "output_scale", "SCB", "scales",
                       "q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale",
                       "_weight_zero_point", "weight_zero_point"})) {
    return true;
  }
  // Other layers have a "scale" too, but no codes beside it. A tensor that comes alone cannot show
  // that, and counts if it is a matrix.
  if (last != "scale") return false;
  const std::string weight = tensor.name.substr(0, tensor.name.size() - last.size()) + "weight";
  const bool is_alone = std::ranges::all_of(
      others, [&](const ShardInfo& other) { return other.name == tensor.name; });
  return (is_alone && tensor.shape.size() == 2) || module_of(tensor.name).ends_with(".weight") ||
         std::ranges::any_of(others, [&](const ShardInfo& other) {
           return other.name == weight &&
                  !can_cast(other.dtype, DType::kBF16, Casting::kFromAnyFloat);
         });
}

bool is_weight_scale(const ShardInfo& tensor, const std::vector<ShardInfo>& others) {
  const std::string_view last = last_piece(tensor.name);
  return (!last.ends_with("_scale") || last.find("weight") != std::string_view::npos ||
          last.ends_with("_proj_scale")) &&
         is_scale(tensor, others);
}

bool is_router_bias(std::string_view name) {
  return is_one_of(last_piece(name), {"e_score_correction_bias", "expert_bias"});
}

bool is_vocabulary(const TensorSpec& tensor) {
  const LayerKind kind = role_of(tensor).kind;
  const auto has = [&](auto... words) {
    return ((tensor.name.find(words) != std::string::npos) || ...);
  };
  return !tensor.shape.empty() && tensor.shape.size() <= 2 &&
         (kind == LayerKind::kHead ||
          (kind == LayerKind::kEmbedding && tensor.shape.size() == 2 &&
           tensor.name.ends_with(".weight") && !has("pos", "wpe", "type", "_bias", "proj")));
}

bool is_training_only(std::string_view name) {
  return is_one_of(last_piece(name), {"masked_spec_embed", "num_batches_tracked"});
}

void NameBridge::learn(const std::vector<ShardInfo>& shards) {
  std::set<std::string> unknown;
  for (const ShardInfo& shard : shards) {
    std::string name = checkpoint_name(shard.name);
    if (const auto tensor = schema_.find(name)) {
      known_ += is_claimed_[*tensor] ? 0 : 1;
      is_claimed_[*tensor] = true;
    } else {
      unknown.insert(std::move(name));
    }
  }
  if (!change_ && !unknown.empty()) choose_change(unknown);
}

// A model's prefix is on most of its names, or on none. A head that only resembles a part of the
// model must not pass for that part.
void NameBridge::choose_change(const std::set<std::string>& unknown) {
  std::set<std::string> prefixes;
  for (const TensorSpec& tensor : schema_.tensors()) prefixes.insert(prefix_of(tensor.name));
  std::map<Change, std::size_t> votes;
  for (const std::string& name : unknown) {
    if (const Change drop(prefix_of(name), ""); search(name, drop)) ++votes[drop];
    for (const std::string& prefix : prefixes) {
      if (const Change add("", prefix); search(name, add)) ++votes[add];
    }
  }
  std::size_t most = known_ + votes[Change()];
  for (const auto& [change, count] : votes) {
    if (count >= most) change_ = count > most ? std::optional(change) : std::nullopt;
    most = std::max(most, count);
  }
}

std::optional<std::size_t> NameBridge::find(const ShardInfo& shard) {
  const std::string name = checkpoint_name(shard.name);
  if (const auto tensor = schema_.find(name)) return tensor;
  if (const auto earlier = bridged_.find(name); earlier != bridged_.end()) return earlier->second;
  std::optional<std::size_t> tensor = search(name, {});
  if (!tensor && change_) tensor = search(name, *change_);
  if (!tensor) return std::nullopt;
  is_claimed_[*tensor] = true;
  return bridged_[name] = *tensor;
}

std::optional<std::size_t> NameBridge::search(const std::string& name, const Change& change) const {
  if (!name.starts_with(change.first)) return std::nullopt;
  for (const std::string& spelling :
       spellings_of(change.second + name.substr(change.first.size()))) {
    const std::optional<std::size_t> tensor = schema_.find(spelling);
    if (tensor && !is_claimed_[*tensor]) return tensor;
  }
  return std::nullopt;
}

std::vector<ShardInfo> with_names_of(const Schema& schema, std::vector<ShardInfo> shards) {
  NameBridge bridge(schema);
  bridge.learn(shards);
  for (ShardInfo& shard : shards) {
    if (const std::optional<std::size_t> tensor = bridge.find(shard))
      shard.name = schema[*tensor].name;
  }
  return shards;
}

}  // namespace sparsesync
