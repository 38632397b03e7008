#pragma once

#include <memory>
#include <string>

#include "sparsesync/split.h"
#include "tensor/cuts.h"
#include "tensor/tensor_map.h"

// From the way that workers split tensors to a publisher's cuts, and back.
namespace sparsesync {

// Throws std::invalid_argument for a number that is out of range.
void require_valid_split(const Split& split);
// As Python would write it.
std::string describe(const Split& split);

// Null for a split with no rules. Throws MismatchError for a rule that applies to no tensor.
std::shared_ptr<const Cuts> choose_cuts(const Split& split, const Schema& schema);

// A split whose cuts as many of the map's blocks fit as can.
Split suggest_split(const TensorMap& map);

}  // namespace sparsesync
