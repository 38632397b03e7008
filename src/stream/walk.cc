#include "stream/walk.h"

#include <algorithm>

namespace sparsesync {
namespace {

// A version's age is the number of edges between it and the target.
class Walk {
 public:
  // Without a path, it takes the deltas.
  Walk(const Goal& goal, const Path* path, double most_cost, History& history)
      : goal_(goal),
        path_(path),
        most_cost_(most_cost),
        history_(history),
        open_(goal.tensors),
        origins_(goal.schema.size()),
        ages_(goal.schema.size()),
        needs_anchor_(goal.live == nullptr && !history.has_base()) {}

  CostedPlan run() {
    bool may_start_live = goal_.live != nullptr;
    for (visit(goal_.target, may_start_live); !open_.empty() && is_worth_going_on();) {
      const Edge edge = visited_.back().edge.value();
      may_start_live = may_start_live && history_.suits_live(edge.to);
      visit(edge.from, may_start_live);
    }
    if (!open_.empty()) {
      const TensorDigests base = history_.base_digests(open_);
      for (std::size_t age = 0; age < visited_.size() && !base.empty(); ++age) {
        match(base, visited_[age].info.digests, Origin::kBase, age);
      }
    }
    return with_costs(finish());
  }

 private:
  struct Visit {
    std::uint64_t version = 0;
    PlannedVersion info;
    const TensorDigests* as_live = nullptr;
    std::optional<Edge> edge;  // That leads to it.
  };
  struct Anchor {
    std::size_t age = 0;
    std::uint64_t bytes = 0;
  };

  void visit(std::uint64_t version, bool may_start_live) {
    const std::size_t age = visited_.size();
    if (path_ == nullptr) history_.expect_walk_from(version);
    Visit& here = visited_.emplace_back(Visit{version, history_.at(version)});
    if (here.info.delta_bytes && version > 0)
      here.edge = {version - 1, version, *here.info.delta_bytes};
    if (path_ != nullptr && age == path_->size()) {
      here.edge.reset();
    } else if (path_ != nullptr && (*path_)[path_->size() - 1 - age].is_span()) {
      here.edge = (*path_)[path_->size() - 1 - age];
    }
    if (!may_start_live) return;
    here.as_live = history_.live_digests_at(version, here.info);
    match(*goal_.live, here.as_live, Origin::kLive, age);
  }

  void match(const TensorDigests& held, const TensorDigests* digests, Origin origin,
             std::size_t age) {
    if (digests == nullptr) return;
    std::erase_if(open_, [&](std::size_t tensor) {
      if (held[tensor] != (*digests)[tensor]) return false;
      origins_[tensor] = origin;
      ages_[tensor] = age;
      return true;
    });
  }

  bool is_worth_going_on() {
    walked_cost_ += cost_at(visited_.size() - 1);
    const bool can_go_on = visited_.back().edge && walked_cost_ <= most_cost_;
    // A worker in step takes its one delta, and never hears of anchors.
    if (can_go_on && visited_.size() == 1 && !needs_anchor_) return true;
    for (; !anchor_ && searched_ < visited_.size(); ++searched_) {
      const std::optional<std::uint64_t> bytes = history_.anchor_bytes(visited_[searched_].version);
      if (bytes) anchor_ = {searched_, *bytes};
    }
    if (!can_go_on || !anchor_) return can_go_on;
    if (needs_anchor_) return false;

    double share = share_of_bytes(1);
    for (const std::size_t tensor : open_) share += share_of(tensor);
    double cost = 0;
    for (std::size_t age = anchor_->age; age < visited_.size(); ++age) {
      cost +=
          share * cost_at(age) + (1 - share) * static_cast<double>(visited_[age].info.lookup_bytes);
    }
    return cost <= share * static_cast<double>(anchor_->bytes);
  }

  [[nodiscard]] double cost_at(std::size_t age) const {
    return static_cast<double>(
        replay_cost(visited_[age].edge.value_or(Edge()).bytes, goal_.schema));
  }
  [[nodiscard]] double share_of_bytes(std::uint64_t bytes) const {
    return static_cast<double>(bytes) / static_cast<double>(goal_.schema.dense_bytes() + 1);
  }
  [[nodiscard]] double share_of(std::size_t tensor) const {
    return share_of_bytes(tensor_bytes(goal_.schema[tensor].dtype, goal_.schema[tensor].shape));
  }

  Plan finish() {
    Plan plan{.starts = std::vector<Start>(goal_.schema.size())};
    if (!anchor_) {
      plan.unreachable = open_;
    } else if (!open_.empty()) {
      plan.anchor = visited_[anchor_->age].version;
      for (const std::size_t tensor : open_) {
        origins_[tensor] = Origin::kAnchor;
        ages_[tensor] = anchor_->age;
      }
    }

    std::size_t farthest = 0;
    for (const std::size_t tensor : goal_.tensors) farthest = std::max(farthest, ages_[tensor]);
    plan.first_version = visited_[farthest].version;
    for (std::size_t age = farthest; age-- > 0;) plan.path.push_back(visited_[age].edge.value());
    const TensorDigests* first = visited_[farthest].as_live;
    plan.live_is_first_version = first != nullptr;
    for (const std::size_t tensor : goal_.tensors) {
      plan.starts[tensor] = {origins_[tensor], farthest - ages_[tensor]};
      if (first != nullptr && (*goal_.live)[tensor] != (*first)[tensor])
        plan.live_is_first_version = false;
    }
    return plan;
  }

  [[nodiscard]] CostedPlan with_costs(Plan plan) const {
    if (!plan.unreachable.empty()) return {std::move(plan)};
    std::vector<double> cost_from(1);
    for (std::size_t age = 0; age < plan.path.size(); ++age)
      cost_from.push_back(cost_from.back() + cost_at(age));
    const double anchor_cost = plan.anchor ? static_cast<double>(anchor_.value().bytes) : 0;
    CostedPlan costed{std::move(plan), 0, cost_from.back() + anchor_cost, true};
    for (const std::size_t tensor : goal_.tensors) {
      const Origin origin = origins_[tensor];
      costed.cost += share_of(tensor) *
                     (cost_from[ages_[tensor]] + (origin == Origin::kAnchor ? anchor_cost : 0));
      if (origin != Origin::kLive) costed.is_all_live = false;
    }
    return costed;
  }

  const Goal& goal_;
  const Path* path_;
  double most_cost_;
  History& history_;
  std::vector<std::size_t> open_;  // The tensors that have no start yet.
  std::vector<Origin> origins_;
  std::vector<std::size_t> ages_;
  bool needs_anchor_;  // There is nothing else to start from.
  std::vector<Visit> visited_;
  double walked_cost_ = 0;
  std::size_t searched_ = 0;
  std::optional<Anchor> anchor_;
};

}  // namespace

CostedPlan walk_path(const Goal& goal, const Path& path, History& history) {
  return Walk(goal, &path, kUnbounded, history).run();
}

CostedPlan walk_deltas(const Goal& goal, double most_cost, History& history) {
  return Walk(goal, nullptr, most_cost, history).run();
}

}  // namespace sparsesync
