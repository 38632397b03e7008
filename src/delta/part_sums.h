#pragma once

#include <span>
#include <vector>

#include "format/digest.h"
#include "tensor/chunks.h"

// From the sums of blocks, which any number of ranks may hold, to the digests of tensors.
namespace sparsesync {

struct PartSum {
  std::size_t tensor = 0;
  Box box;
  Sum sum;
  bool is_known = true;
};

// Stands for a tensor that has no one value: its copies differ, or a part of it is not known.
inline constexpr std::uint64_t kNoDigest = 0;

std::vector<PartSum> sum_parts(const TensorMap& map, std::span<const Part> parts,
                               CallContext& context);
// Of what the map holds of the tensors.
std::vector<PartSum> sum_tensors(const TensorMap& map, std::span<const std::size_t> tensors,
                                 CallContext& context);

// Both add up each tensor's parts, counting equal boxes once, and throw MismatchError if the parts
// do not tile it. The first throws that too if replicas differ. The second covers only `tensors`,
// which ascend, and gives kNoDigest for the others.
TensorDigests add_up(const Schema& schema, std::vector<PartSum> parts);
TensorDigests add_up_some(const Schema& schema, std::span<const std::size_t> tensors,
                          std::vector<PartSum> parts);
// Replaces the digests of the tensors that have parts with the digests of just those parts.
TensorDigests add_up_partially(TensorDigests digests, std::span<const PartSum> parts);

}  // namespace sparsesync
