#include "stream/planner.h"

namespace sparsesync {
namespace {

// A version's age is how far it lies before the target.
class Planner {
 public:
  Planner(const Schema& schema, std::uint64_t target, const std::vector<std::size_t>& tensors,
          History& history)
      : schema_(schema),
        target_(target),
        tensors_(tensors),
        history_(history),
        open_(tensors),
        origins_(schema.size()),
        ages_(schema.size()) {}

  Plan run(const TensorDigests* live) {
    needs_anchor_ = live == nullptr && !history_.has_base();
    do {
      const std::size_t age = visited_.size();
      const VersionInfo& info = visited_.emplace_back(history_.at(target_ - age));
      as_live_.push_back(live != nullptr ? history_.live_digests_at(target_ - age, info) : nullptr);
      if (live != nullptr) match(*live, as_live_[age], Origin::kLive, age);
    } while (!open_.empty() && is_worth_going_on());
    if (!open_.empty()) {
      const TensorDigests base = history_.base_digests(open_);
      for (std::size_t age = 0; age < visited_.size() && !base.empty(); ++age) {
        match(base, visited_[age].digests, Origin::kBase, age);
      }
    }
    return finish(live);
  }

 private:
  struct Anchor {
    std::size_t age = 0;
    std::uint64_t bytes = 0;
  };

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
    const bool can_go_on = visited_.back().delta_bytes && visited_.size() <= target_;
    // A worker in step takes its one delta, and never hears of anchors.
    if (can_go_on && visited_.size() == 1 && !needs_anchor_) return true;
    for (; !anchor_ && searched_ < visited_.size(); ++searched_) {
      const std::optional<std::uint64_t> bytes = history_.anchor_bytes(target_ - searched_);
      if (bytes) anchor_ = {searched_, *bytes};
    }
    if (!can_go_on || !anchor_) return can_go_on;
    if (needs_anchor_) return false;
    const double share = open_share();
    double cost = 0;
    for (std::size_t age = anchor_->age; age < visited_.size(); ++age) {
      const VersionInfo& info = visited_[age];
      cost += share * static_cast<double>(replay_cost(info.delta_bytes.value_or(0), schema_)) +
              (1 - share) * static_cast<double>(info.lookup_bytes);
    }
    return cost <= share * static_cast<double>(anchor_->bytes);
  }

  [[nodiscard]] double open_share() const {
    std::uint64_t bytes = 1;
    for (const std::size_t tensor : open_) {
      bytes += tensor_bytes(schema_[tensor].dtype, schema_[tensor].shape);
    }
    return static_cast<double>(bytes) / static_cast<double>(schema_.dense_bytes() + 1);
  }

  Plan finish(const TensorDigests* live) {
    Plan plan{.starts = std::vector<Start>(schema_.size())};
    if (!anchor_) {
      plan.unreachable = open_;
    } else if (!open_.empty()) {
      plan.anchor = target_ - anchor_->age;
      for (const std::size_t tensor : open_) {
        origins_[tensor] = Origin::kAnchor;
        ages_[tensor] = anchor_->age;
      }
    }
    std::size_t farthest = 0;
    for (const std::size_t tensor : tensors_) farthest = std::max(farthest, ages_[tensor]);
    plan.first_version = target_ - farthest;
    const TensorDigests* first = as_live_[farthest];
    plan.live_is_first_version = live != nullptr && first != nullptr;
    for (const std::size_t tensor : tensors_) {
      plan.starts[tensor] = {origins_[tensor], farthest - ages_[tensor]};
      if (live == nullptr || first == nullptr) continue;
      if ((*live)[tensor] != (*first)[tensor]) plan.live_is_first_version = false;
    }
    return plan;
  }

  const Schema& schema_;
  std::uint64_t target_;
  const std::vector<std::size_t>& tensors_;
  History& history_;
  std::vector<std::size_t> open_;  // The tensors that have no start yet.
  std::vector<Origin> origins_;
  std::vector<std::size_t> ages_;
  std::vector<VersionInfo> visited_;
  std::vector<const TensorDigests*> as_live_;  // For each of those.
  std::size_t searched_ = 0;
  std::optional<Anchor> anchor_;
  bool needs_anchor_ = false;  // There is nothing else to start from.
};

}  // namespace

std::uint64_t replay_cost(std::uint64_t delta_bytes, const Schema& schema) {
  return std::max(delta_bytes, schema.dense_bytes() / 512);
}

Plan make_plan(const Schema& schema, std::uint64_t target, const std::vector<std::size_t>& tensors,
               const TensorDigests* live, History& history) {
  return Planner(schema, target, tensors, history).run(live);
}

}  // namespace sparsesync
