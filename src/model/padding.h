#pragma once

#include "tensor/schema.h"

namespace sparsesync {

// Whether two tensors are one vocabulary, of which one has more rows.
[[nodiscard]] bool differ_in_rows(const TensorSpec& tensor, const Shape& other);

// The shard without its rows beyond the tensor's. Throws MismatchError unless those are zeros,
// since they might be real tokens. `remedy` says what to do if they are.
ShardInfo without_padding(const Source& weights, std::size_t shard, const TensorSpec& tensor,
                          std::string_view remedy);

}  // namespace sparsesync
