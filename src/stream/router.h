#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "format/records.h"

namespace sparsesync {

// A delta or a span.
struct Edge {
  std::uint64_t from = 0;
  std::uint64_t to = 0;
  std::uint64_t bytes = 0;

  [[nodiscard]] bool is_span() const { return to > from + 1; }
};

inline Edge edge_of(const DataRef& data) {
  return {data.from.value(), data.attempt.version, data.bytes};
}

inline constexpr std::uint64_t kShortestSpan = 4;

// Edges that follow one another, oldest first.
using Path = std::vector<Edge>;

// Finds the cheapest path between two versions. It takes each delta to exist, and to be of one
// size, until it is told otherwise. So it needs no record of the versions in between.
class Router {
 public:
  // No edge counts as less than `least_cost`, which stands for its requests and its decoding.
  Router(std::vector<Edge> spans, std::uint64_t delta_bytes, std::uint64_t least_cost);

  void rule_out(const Edge& edge);

  // Through each of the stops. Absent if there is none, or if it has too many edges to be likely.
  [[nodiscard]] std::optional<Path> find(const std::set<std::uint64_t>& stops) const;
  [[nodiscard]] double cost(const Path& path) const;

 private:
  bool extend(Path& path, std::uint64_t from, std::uint64_t to) const;
  [[nodiscard]] double cost(std::uint64_t bytes) const;

  std::vector<Edge> spans_;  // In the order of their ends.
  std::uint64_t delta_bytes_;
  std::uint64_t least_cost_;
  std::set<std::uint64_t> without_delta_;
};

}  // namespace sparsesync
