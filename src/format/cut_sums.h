#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "format/digest.h"
#include "tensor/cuts.h"
#include "tensor/tensor_map.h"

namespace sparsesync {

// Where a version's tensors are cut, with a sum for each block. No chunk of its delta crosses a
// cut, so a rank that holds whole blocks can decode and verify them by itself.
struct CutSums {
  std::shared_ptr<const Cuts> cuts;
  std::vector<Sum> sums;

  // The smallest box of whole blocks around a box that has cells.
  [[nodiscard]] Box hull(const Schema& schema, std::size_t tensor, const Box& box) const;
  // Absent unless the box is made of whole blocks of a cut tensor, or is empty.
  [[nodiscard]] std::optional<Sum> sum_of(std::size_t tensor, const Box& box) const;
  // The digest of just what the map holds of a split tensor. Absent unless that fits the cuts.
  [[nodiscard]] std::optional<std::uint64_t> partial_digest(const TensorMap& map,
                                                            std::size_t tensor) const;
};

// It is two frames, like a bucket, which is all that a relay of any release asks of its key.
Buffer make_cuts_object(const CutSums& sums);
// Throws CorruptError unless the cuts suit the schema, and the sums add up to the digests.
CutSums parse_cuts_object(Bytes object, const Schema& schema, const TensorDigests& digests,
                          std::string_view what);

}  // namespace sparsesync
