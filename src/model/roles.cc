#include "model/roles.h"

#include <algorithm>
#include <vector>

#include "base/number.h"
#include "base/text.h"
#include "tensor/dtype.h"

namespace sparsesync {
namespace {

constexpr std::int64_t kMostFusedExperts = 4096;

using NamePieces = std::vector<std::string_view>;

NamePieces split_at_dots(std::string_view name) {
  NamePieces pieces;
  for (std::size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.')) {
    pieces.push_back(name.substr(0, dot));
    name.remove_prefix(dot + 1);
  }
  pieces.push_back(name);
  return pieces;
}

// The first rule that fits decides, so "post_attention_layernorm" is a norm.
LayerKind kind_of(std::string_view name) {
  const std::string text = "." + lower_case(name) + ".";
  const auto has = [&](auto... words) { return ((text.find(words) != std::string::npos) || ...); };
  if (has("norm", ".ln_", ".ln.")) return LayerKind::kNorm;
  if (has("lm_head", ".output_layer.", ".embed_out.", ".predictions.decoder.") ||
      name == "output.weight" || name == "proj_out.weight") {
    return LayerKind::kHead;
  }
  if (has("embed", ".wte.", ".wpe.", ".shared.weight.", "_bias.weight."))
    return LayerKind::kEmbedding;
  if (has("router", ".gate.", "expert_gate")) return LayerKind::kRouter;
  if (has("shared_expert")) return LayerKind::kSharedExpert;
  if (has(".experts.", ".local_experts.")) return LayerKind::kExpert;
  if (has("attn", "attention")) return LayerKind::kAttention;
  if (has("mlp", "ffn", "feed_forward")) return LayerKind::kMlp;
  return LayerKind::kOther;
}

// Megatron's grouped layers call their tensors "weight0", "weight1" and so on.
std::optional<std::uint64_t> number_after_word(std::string_view piece) {
  for (const std::string_view word : {"weight", "bias"}) {
    if (piece.starts_with(word)) return parse_number(piece.substr(word.size()));
  }
  return std::nullopt;
}

std::optional<Experts> experts_of(const TensorSpec& tensor, const NamePieces& pieces) {
  const auto last_match = std::find_if(pieces.rbegin() + 1, pieces.rend(), [](auto piece) {
    return piece == "experts" || piece == "local_experts";
  });
  if (last_match == pieces.rend()) return std::nullopt;
  const std::string group(tensor.name.data(), last_match->data() + last_match->size());
  if (const auto number = parse_number(*last_match.base())) return Experts{group, *number};
  if (const auto number = number_after_word(pieces.back())) return Experts{group, *number};
  const Shape cells = cell_shape(tensor.dtype, tensor.shape);
  const bool is_fused = cells.size() >= (pieces.back().ends_with("bias") ? 2U : 3U);
  if (!is_fused || volume(cells) == 0 || cells[0] > kMostFusedExperts) return std::nullopt;
  return Experts{group, 0, static_cast<std::uint64_t>(cells[0])};
}

}  // namespace

TensorRole role_of(const TensorSpec& tensor) {
  const NamePieces pieces = split_at_dots(tensor.name);
  TensorRole role{kind_of(tensor.name)};
  for (const std::string_view piece : pieces) {
    role.layer = parse_number(piece);
    if (role.layer || piece.ends_with("experts")) break;
  }
  if (role.kind == LayerKind::kExpert) role.experts = experts_of(tensor, pieces);
  return role;
}

}  // namespace sparsesync
