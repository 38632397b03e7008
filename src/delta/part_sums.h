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

std::vector<PartSum> sum_parts(const Layout& layout, std::span<const Part> parts, Work& work);

// Collective: every rank's sums.
std::vector<PartSum> gather_sums(std::vector<PartSum> mine, const Schema& schema, Work& work);

// Both add up each tensor's parts, counting equal boxes once, and throw MismatchError if the parts
// do not tile it. The first throws that too if replicas differ. The second covers only `tensors`,
// which ascend, and gives kNoDigest for the others.
TensorDigests add_up(const Schema& schema, std::vector<PartSum> parts);
TensorDigests add_up_some(const Schema& schema, std::span<const std::size_t> tensors,
                          std::vector<PartSum> parts);

// The digests of tensors that a layout holds whole, by itself.
TensorDigests digest_tensors(const Layout& layout, std::span<const std::size_t> held, Work& work);
// Collective: the same for tensors that the ranks hold between them.
TensorDigests digest_together(const Layout& layout, std::span<const std::size_t> tensors,
                              Work& work);

}  // namespace sparsesync
