#include "delta/twins.h"

#include <map>

namespace sparsesync {
namespace {

constexpr std::uint64_t kSmallestTwinBytes = 4 * limits::kKiB;

bool were_equal(const Twin& twin, const TensorMap* old, const TensorDigests* old_digests) {
  if (old_digests != nullptr) return (*old_digests)[twin.tensor] == (*old_digests)[twin.original];
  return old == nullptr || old->first_name(twin.tensor) == old->first_name(twin.original);
}

bool hold_same_bits(const TensorMap& weights, const Twin& twin, const Deadline& deadline) {
  const TileGrid grid(weights.schema().cells(twin.tensor));
  Buffer first;
  Buffer second;
  for (std::uint64_t tile = 0; tile < grid.count(); ++tile) {
    deadline.check("comparing tensors");
    const Bytes a = weights.read(twin.tensor, grid.tile(tile), first);
    const Bytes b = weights.read(twin.original, grid.tile(tile), second);
    if (!std::equal(a.begin(), a.end(), b.begin())) return false;
  }
  return true;
}

}  // namespace

std::vector<Twin> find_tied_twins(const Ties& ties, const TensorMap* old,
                                  const TensorDigests* old_digests) {
  std::vector<Twin> twins;
  for (const auto& [tensor, first] : ties) {
    if (were_equal({tensor, first}, old, old_digests)) twins.push_back({tensor, first});
  }
  return twins;
}

std::vector<Twin> find_equal_twins(const TensorMap& weights, const TensorDigests& digests,
                                   CallContext& context) {
  const Schema& schema = weights.schema();
  std::vector<Twin> twins;
  std::map<std::uint64_t, std::size_t> first_with;
  for (std::size_t tensor = 0; tensor < schema.size(); ++tensor) {
    if (tensor_bytes(schema[tensor].dtype, schema[tensor].shape) < kSmallestTwinBytes) continue;
    const Twin twin{tensor, first_with.emplace(digests[tensor], tensor).first->second};
    if (twin.original != tensor && are_alike(schema[tensor], schema[twin.original]) &&
        hold_same_bits(weights, twin, context.deadline)) {
      twins.push_back(twin);
    }
  }
  return twins;
}

}  // namespace sparsesync
