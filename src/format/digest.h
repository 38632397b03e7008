#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/hash.h"
#include "codec/changes.h"
#include "kernels/sum.h"
#include "tensor/box.h"
#include "tensor/schema.h"

namespace sparsesync {

using kernels::Sum;
using TensorDigests = std::vector<std::uint64_t>;  // In the order of a schema.

std::uint64_t tensor_digest(const Sum& sum);
Hash128 model_digest(const Schema& schema, std::span<const std::uint64_t> digests);

// Sums the cells of one box, which lies within one tile, by their places in the whole tensor.
class BoxSums {
 public:
  BoxSums(const TensorSpec& tensor, const Box& box);

  [[nodiscard]] Sum of_cells(Bytes cells) const;
  [[nodiscard]] Sum of_cells(Bytes cells, CachePrefetch& ahead) const;
  [[nodiscard]] Sum of_changes(const Changes& changes) const;

  // Whether the box is one row-major range of the tensor, so that it can be summed in strips.
  [[nodiscard]] bool is_range() const { return where_.is_contiguous(); }
  [[nodiscard]] Sum of_strip(const std::uint8_t* cells, std::size_t first, std::size_t count,
                             CachePrefetch& ahead) const;

 private:
  std::size_t cell_bytes_;
  StridedBox where_;  // Counts cells, not bytes.
};

}  // namespace sparsesync
