#pragma once

#include <span>
#include <vector>

#include "format/digest.h"
#include "tensor/chunks.h"
#include "tensor/cuts.h"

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

// What to make of a tensor whose replicas differ, or of which a part is not known.
enum class OnDoubt : std::uint8_t { kThrow, kGiveNone };

// Adds up the parts of `tensors`, which ascend, and gives kNoDigest for the others. Equal boxes
// count once. Throws MismatchError if a tensor's parts do not tile it.
TensorDigests add_up(const Schema& schema, std::span<const std::size_t> tensors,
                     std::vector<PartSum> parts, OnDoubt on_doubt);
// Of every tensor, with no doubt allowed.
TensorDigests add_up(const Schema& schema, std::vector<PartSum> parts);

// Replaces the digests of the tensors that have parts with the digests of just those parts.
TensorDigests add_up_partially(TensorDigests digests, std::span<const PartSum> parts);

// A sum for each block of the cuts. Each part lies within one block, and equal boxes count once.
std::vector<Sum> add_up_blocks(const Cuts& cuts, std::vector<PartSum> parts);

}  // namespace sparsesync
