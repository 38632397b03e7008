#pragma once

#include <limits>

#include "stream/planner.h"

namespace sparsesync {

// A walk goes back from the target, edge by edge. Each tensor starts at the first version where the
// live weights have it, or else where the base has it, or else at an anchor.

struct Goal {
  const Schema& schema;
  std::uint64_t target = 0;
  const std::vector<std::size_t>& tensors;
  const TensorDigests* live = nullptr;
};

inline constexpr double kUnbounded = std::numeric_limits<double>::infinity();

struct CostedPlan {
  Plan plan;
  // In bytes. Both are unbounded if a tensor is unreachable.
  double cost = kUnbounded;
  double whole_cost = kUnbounded;  // If every tensor needed every edge, and the anchor.
  bool is_all_live = false;
};

// Along a path whose edges are usable.
CostedPlan walk_path(const Goal& goal, const Path& path, History& history);
// Along the deltas, for as long as they cost less than an anchor, and less than `most_cost`.
CostedPlan walk_deltas(const Goal& goal, double most_cost, History& history);

}  // namespace sparsesync
