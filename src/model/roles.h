#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "tensor/schema.h"

// What a tensor is for, as far as its name tells. docs/analyze.md gives the rules.
namespace sparsesync {

enum class LayerKind : std::uint8_t {
  kEmbedding,
  kAttention,
  kMlp,
  kExpert,
  kSharedExpert,
  kRouter,
  kNorm,
  kHead,
  kOther,
};

inline constexpr std::array<std::string_view, 9> kLayerKindNames = {
    "embedding", "attention", "mlp", "expert", "shared expert", "router", "norm", "head", "other"};

// Experts `first` and up, each of which has an equal part of the tensor's first dimension.
struct Experts {
  std::string group;  // The name as far as "experts".
  std::uint64_t first = 0;
  std::uint64_t count = 1;
};

struct TensorRole {
  LayerKind kind = LayerKind::kOther;
  std::optional<std::uint64_t> layer;
  std::optional<Experts> experts;
};

TensorRole role_of(const TensorSpec& tensor);

}  // namespace sparsesync
