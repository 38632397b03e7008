#include "stream/router.h"

#include <algorithm>
#include <limits>
#include <map>

namespace sparsesync {
namespace {

constexpr std::uint64_t kMostEdges = 1024;
constexpr double kNoWay = std::numeric_limits<double>::infinity();

// The cheapest way to a version ends with a span, or else with the deltas since `before`.
struct Arrival {
  double cost = kNoWay;
  std::uint64_t before = 0;
  const Edge* span = nullptr;
};

}  // namespace

Router::Router(std::vector<Edge> spans, std::uint64_t delta_bytes, std::uint64_t least_cost)
    : spans_(std::move(spans)), delta_bytes_(delta_bytes), least_cost_(least_cost) {
  std::ranges::stable_sort(spans_, {}, &Edge::to);
}

void Router::rule_out(const Edge& edge) {
  if (!edge.is_span()) without_delta_.insert(edge.to);
  std::erase_if(spans_,
                [&](const Edge& span) { return span.from == edge.from && span.to == edge.to; });
}

double Router::cost(std::uint64_t bytes) const {
  return static_cast<double>(std::max(bytes, least_cost_));
}

double Router::cost(const Path& path) const {
  double total = 0;
  for (const Edge& edge : path) total += cost(edge.bytes);
  return total;
}

std::optional<Path> Router::find(const std::set<std::uint64_t>& stops) const {
  Path path;
  std::optional<std::uint64_t> at;
  for (const std::uint64_t stop : stops) {
    if (at && !extend(path, *at, stop)) return std::nullopt;
    at = stop;
  }
  return path;
}

// Edges only go forward, so one pass over the versions where spans start or end is enough.
bool Router::extend(Path& path, std::uint64_t from, std::uint64_t to) const {
  std::vector<const Edge*> within;
  std::map<std::uint64_t, Arrival> arrivals = {{from, {0}}, {to, {}}};
  for (const Edge& span : spans_) {
    if (span.from < from || span.to > to) continue;
    within.push_back(&span);
    arrivals.insert({{span.from, {}}, {span.to, {}}});
  }

  auto span = within.begin();
  for (auto at = std::next(arrivals.begin()); at != arrivals.end(); ++at) {
    const auto& [before, earlier] = *std::prev(at);
    const auto lost = without_delta_.upper_bound(before);
    if (lost == without_delta_.end() || *lost > at->first) {
      at->second = {earlier.cost + static_cast<double>(at->first - before) * cost(delta_bytes_),
                    before};
    }
    for (; span != within.end() && (*span)->to == at->first; ++span) {
      const double total = arrivals[(*span)->from].cost + cost((*span)->bytes);
      if (total < at->second.cost) at->second = {total, (*span)->from, *span};
    }
  }
  if (arrivals[to].cost == kNoWay) return false;

  Path backwards;
  for (std::uint64_t at = to; at != from;) {
    const Arrival& arrival = arrivals[at];
    if (arrival.span != nullptr) {
      backwards.push_back(*arrival.span);
      at = arrival.before;
    }
    if (backwards.size() + (at - arrival.before) > kMostEdges) return false;
    for (; at > arrival.before; --at) backwards.push_back({at - 1, at, delta_bytes_});
  }
  path.insert(path.end(), backwards.rbegin(), backwards.rend());
  return true;
}

}  // namespace sparsesync
