#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "delta/part_sums.h"

namespace sparsesync {

struct LiveOptions {
  MismatchWording wording;
  std::optional<std::vector<std::string>> only;  // The tensors to follow, if not all.
  std::optional<std::uint64_t> patch_bytes;
  Coverage coverage = Coverage::kWhole;
  // No other rank completes its parts of tensors, so digests cover just those parts.
  bool has_partial_digests = false;
  // Tensors that only one side has, and that are passed over.
  std::set<std::string> left_out;
  std::shared_ptr<Target> owner;  // Of the target, if nothing else keeps it alive.
};

// Has a caller's target choose its names and look its memory up again.
void refresh_for(Target& target, const Schema& schema);

// The tensors that `only` names, ascending. Throws MismatchError for a name that is unknown.
std::vector<std::size_t> followed_tensors(const Schema& schema,
                                          const std::optional<std::vector<std::string>>& only,
                                          const Source& weights);

// The weights that an update is for, as they lie now. The target must outlive this.
class LiveWeights {
 public:
  // Comes after refresh_for(). Throws MismatchError unless the target has the schema's tensors, and
  // UnsupportedError if it is read-only.
  LiveWeights(Target& target, std::shared_ptr<const Schema> schema, const LiveOptions& options);
  LiveWeights(const LiveWeights&) = delete;
  LiveWeights& operator=(const LiveWeights&) = delete;

  [[nodiscard]] Target& target() const { return target_; }
  [[nodiscard]] const std::shared_ptr<const Schema>& schema() const { return schema_; }
  [[nodiscard]] const TensorMap& map() const { return map_; }
  // As the target had them when it was looked up.
  [[nodiscard]] const std::vector<ShardInfo>& shards() const { return shards_; }
  [[nodiscard]] std::uint64_t patch_budget_bytes() const { return patch_budget_bytes_; }
  [[nodiscard]] bool has_partial_digests() const { return has_partial_digests_; }

  // The tensors whose digests count, which other ranks may hold. Ascending.
  [[nodiscard]] const std::vector<std::size_t>& followed() const { return followed_; }
  // Whether this rank patches the tensor: it holds some of it, under the first name of its memory.
  [[nodiscard]] bool owns(std::size_t tensor) const {
    return map_.holds(tensor) && !map_.ties().contains(tensor);
  }
  [[nodiscard]] std::vector<std::size_t> owned(std::vector<std::size_t> tensors) const;
  // Whether the tensor may share some of its memory with another, other than by a tie.
  [[nodiscard]] bool overlaps(std::size_t tensor) const;
  // Throws MismatchError if tensors that are tied here are to get different values.
  void require_ties_hold(const TensorDigests& wanted) const;

  // The sums of all that this rank holds of the followed tensors.
  [[nodiscard]] std::vector<PartSum> measure(CallContext& context) const;
  // Adds the sums of tied tensors under their second names, which are not read again.
  void add_tied_sums(std::vector<PartSum>& sums) const;
  // The digests of `tensors`, from sums that no other rank adds to.
  [[nodiscard]] TensorDigests add_up(std::span<const std::size_t> tensors,
                                     std::vector<PartSum> sums) const;

 private:
  std::shared_ptr<Target> owner_;
  Target& target_;
  std::shared_ptr<const Schema> schema_;
  std::vector<std::size_t> followed_;
  std::vector<ShardInfo> shards_;
  TensorMap map_;
  std::uint64_t patch_budget_bytes_;
  bool has_partial_digests_;
};

}  // namespace sparsesync
