#include "stream/planner.h"

#include <algorithm>
#include <map>

#include "stream/walk.h"

namespace sparsesync {
namespace {

// A list of spans may be out of date in many places, and each try costs two round trips.
constexpr int kPathTries = 6;

// Walks the paths from the likely starts, and keeps the cheapest plan.
class Planner {
 public:
  Planner(const Goal& goal, Shortcuts shortcuts, History& history)
      : goal_(goal), shortcuts_(std::move(shortcuts)), history_(history) {}

  Plan run() {
    std::multimap<double, std::uint64_t> starts;
    for (const LikelyStart& start : shortcuts_.starts) {
      const std::optional<Path> path = shortcuts_.router.find({start.version, goal_.target});
      if (path)
        starts.emplace(shortcuts_.router.cost(*path) + static_cast<double>(start.anchor_bytes),
                       start.version);
    }
    for (const auto& [least_cost, version] : starts) {
      if (least_cost < best_.whole_cost) try_path({version});
    }
    const bool is_reached = best_.cost != kUnbounded;
    if (best_.is_all_live || (is_reached && goal_.live == nullptr)) return std::move(best_.plan);

    // The live weights may hold a version that nobody knew of, in all tensors or in most.
    CostedPlan found = walk_deltas(goal_, best_.whole_cost, history_);
    std::set<std::uint64_t> stops = stops_of(found.plan);
    std::set<std::uint64_t> both = is_reached ? stops_of(best_.plan) : stops;
    both.insert(stops.begin(), stops.end());
    const bool is_found_whole = found.cost != kUnbounded;
    if (found.cost <= best_.cost) best_ = std::move(found);
    try_path(is_found_whole ? stops : both);
    return std::move(best_.plan);
  }

 private:
  // Where most tensors start.
  [[nodiscard]] std::set<std::uint64_t> stops_of(const Plan& plan) const {
    std::size_t first_live = plan.path.size();
    for (const std::size_t tensor : goal_.tensors) {
      const Start& start = plan.starts[tensor];
      if (start.origin == Origin::kLive) first_live = std::min(first_live, start.first_delta);
    }
    return {plan.first_version, plan.anchor.value_or(goal_.target),
            first_live < plan.path.size() ? plan.path[first_live].from : goal_.target};
  }

  void try_path(std::set<std::uint64_t> stops) {
    stops.insert(goal_.target);
    for (int tries = 0; tries < kPathTries; ++tries) {
      const std::optional<Path> path = shortcuts_.router.find(stops);
      if (!path) return;
      const Path lost = history_.find_lost(*path);
      for (const Edge& edge : lost) shortcuts_.router.rule_out(edge);
      if (!lost.empty()) continue;
      CostedPlan walked = walk_path(goal_, *path, history_);
      if (walked.cost < best_.cost) best_ = std::move(walked);
      return;
    }
  }

  const Goal& goal_;
  Shortcuts shortcuts_;
  History& history_;
  CostedPlan best_;
};

}  // namespace

std::uint64_t replay_cost(std::uint64_t delta_bytes, const Schema& schema) {
  return std::max(delta_bytes, schema.dense_bytes() / 512);
}

Plan make_plan(const Schema& schema, std::uint64_t target, const std::vector<std::size_t>& tensors,
               const TensorDigests* live, History& history) {
  const Goal goal{schema, target, tensors, live};
  std::optional<Shortcuts> shortcuts = history.shortcuts();
  return shortcuts ? Planner(goal, std::move(*shortcuts), history).run()
                   : walk_deltas(goal, kUnbounded, history).plan;
}

}  // namespace sparsesync
