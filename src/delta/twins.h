#pragma once

#include <span>
#include <vector>

#include "format/table.h"
#include "tensor/chunks.h"
#include "tensor/layout.h"

// Finds tensors whose chunks would repeat another's, as tied embeddings do.
namespace sparsesync {

// Tensors that share memory, and had equal old values: by their digests if those are given, or
// else by sharing memory too. Without `old`, sharing memory is enough.
std::vector<Twin> find_tied_twins(const std::vector<ShardInfo>& shards, std::span<const Part> parts,
                                  const Layout* old, const TensorDigests* old_digests);

// Large tensors that hold the same bits.
std::vector<Twin> find_equal_twins(const Layout& weights, const TensorDigests& digests, Work& work);

}  // namespace sparsesync
