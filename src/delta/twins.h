#pragma once

#include <span>
#include <vector>

#include "format/table.h"
#include "tensor/chunks.h"
#include "tensor/tensor_map.h"

// Finds tensors whose chunks would repeat another's, as tied embeddings do.
namespace sparsesync {

// The tied tensors whose old values were equal too: by their digests if those are given, or else
// by being tied in `old`. Given neither, a tie is enough.
std::vector<Twin> find_tied_twins(const Ties& ties, const TensorMap* old,
                                  const TensorDigests* old_digests);

// Large tensors that hold the same bits.
std::vector<Twin> find_equal_twins(const TensorMap& weights, const TensorDigests& digests,
                                   CallContext& context);

}  // namespace sparsesync
