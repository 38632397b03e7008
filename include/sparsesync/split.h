#pragma once

#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace sparsesync {

// How workers split the tensors whose names match a shell pattern, such as "*.o_proj.weight".
struct SplitRule {
  std::string pattern;
  // A number of ways along the dimension that engines split, or a number for each dimension.
  std::variant<int, std::vector<int>> ways;
};

// Where a publisher cuts its tensors, so that a worker that holds a part of them needs no more.
struct Split {
  Split() = default;
  // For workers that split tensors evenly, this many ways or any number that divides it.
  Split(int ways) : rules{{"*", ways}} {}  // NOLINT(google-explicit-constructor)
  Split(std::vector<SplitRule> chosen) : rules(std::move(chosen)) {}  // NOLINT

  // A tensor takes the first that matches it, and "*" counts as the last. With none it is not cut.
  std::vector<SplitRule> rules;
};

}  // namespace sparsesync
