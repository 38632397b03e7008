#include "delta/split.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <regex>
#include <set>

#include "base/bounds.h"
#include "base/fail.h"
#include "base/raw.h"
#include "tensor/dtype.h"

namespace sparsesync {
namespace {

using Ways = std::vector<int>;

// The output projections of attention and of the MLP, whose input is what engines split.
constexpr std::array<std::string_view, 11> kOutputLayers = {
    "o_proj", "down_proj", "out_proj",      "c_proj",      "dense",     "fc2",
    "w2",     "wo",        "dense_4h_to_h", "linear_proj", "linear_fc2"};
// Two matrices, one above the other, each of which is split.
constexpr std::array<std::string_view, 2> kStackedLayers = {"gate_up_proj", "linear_fc1"};
constexpr std::array<std::string_view, 7> kVocabularyLayers = {
    "embed_tokens", "lm_head", "wte", "word_embeddings", "embed_in", "embed_out", "tok_embeddings"};
// vLLM and SGLang pad a vocabulary to a multiple of this before they split it.
constexpr std::int64_t kVocabularyPadding = 64;
constexpr int kMostSuggestedWays = 64;

bool is_in_layer(std::string_view name, std::span<const std::string_view> layers) {
  const std::string_view module = name.substr(0, name.rfind('.'));
  return std::ranges::count(layers, module.substr(module.rfind('.') + 1)) != 0;
}

// Where a dimension of `size`, padded to `padded`, is split by any number that divides `ways`.
// Uneven blocks are rounded up, as torch.chunk makes them.
void add_edges(std::int64_t size, std::int64_t padded, int ways, Shape& edges) {
  for (std::int64_t ranks = 2; ranks <= ways; ++ranks) {
    if (ways % ranks != 0) continue;
    const std::int64_t step = divide_up(padded, ranks);
    for (std::int64_t edge = step; edge < size; edge += step) edges.push_back(edge);
  }
  std::ranges::sort(edges);
  edges.erase(std::unique(edges.begin(), edges.end()), edges.end());
}

Ways usual_ways(const std::string& name, std::size_t rank, int ways) {
  const bool is_output = is_in_layer(name, kOutputLayers);
  if (rank < 2 &&
      (is_output || !name.ends_with("bias") || name.find("norm") != std::string::npos)) {
    return {};
  }
  if (rank == 2 && is_output) return {1, ways};
  return {rank <= 2 && ways > 1 && is_in_layer(name, kStackedLayers) ? 2 * ways : ways};
}

// The tensor has cells.
CutGrid grid_for(const Schema& schema, std::size_t tensor, const SplitRule& rule) {
  const std::string& name = schema[tensor].name;
  const Shape cells = schema.cells(tensor);
  const int* usual = std::get_if<int>(&rule.ways);
  const Ways ways =
      usual != nullptr ? usual_ways(name, cells.size(), *usual) : std::get<Ways>(rule.ways);
  std::vector<Shape> edges;
  for (std::size_t d = 0; d < cells.size(); ++d) {
    edges.push_back({0, cells[d]});
    if (d >= ways.size()) continue;
    add_edges(cells[d], cells[d], ways[d], edges[d]);
    if (d == 0 && is_in_layer(name, kVocabularyLayers)) {
      add_edges(cells[d], divide_up(cells[d], kVocabularyPadding) * kVocabularyPadding, ways[d],
                edges[d]);
    }
  }
  return CutGrid(std::move(edges));
}

bool fits_grid(const TensorMap& map, std::size_t tensor, const CutGrid& grid) {
  return std::ranges::all_of(map.shards(tensor), [&](std::size_t shard) {
    const Box& box = map.source().shards()[shard].box;
    return volume(box.extent) == 0 || grid.hull(box) == box;
  });
}

// Absent if the tensor's blocks come of no even split.
std::optional<Ways> ways_that_fit(const TensorMap& map, std::size_t tensor) {
  const Shape cells = map.schema().cells(tensor);
  Ways ways(cells.size(), 1);
  for (std::size_t d = 0; d < cells.size(); ++d) {
    const auto fits_edges = [&] {
      Shape edges = {0, cells[d]};
      add_edges(cells[d], cells[d], ways[d], edges);
      return std::ranges::all_of(map.shards(tensor), [&](std::size_t shard) {
        const Box& box = map.source().shards()[shard].box;
        return std::ranges::binary_search(edges, box.offset[d]) &&
               std::ranges::binary_search(edges, box.offset[d] + box.extent[d]);
      });
    };
    while (!fits_edges()) {
      if (++ways[d] > kMostSuggestedWays) return std::nullopt;
    }
  }
  return ways;
}

}  // namespace

void require_valid_split(const Split& split) {
  for (const SplitRule& rule : split.rules) {
    const int* usual = std::get_if<int>(&rule.ways);
    for (const int ways : usual != nullptr ? Ways{*usual} : std::get<Ways>(rule.ways)) {
      if (ways >= 1 && ways <= limits::kSplitWays) continue;
      fail<std::invalid_argument>("split must be from 1 to {} ways, not {}", limits::kSplitWays,
                                  ways);
    }
  }
}

std::string describe(const Split& split) {
  std::vector<std::string> entries;
  for (const SplitRule& rule : split.rules) {
    const int* usual = std::get_if<int>(&rule.ways);
    if (usual != nullptr && split.rules.size() == 1 && rule.pattern == "*") {
      return std::to_string(*usual);
    }
    entries.push_back(fmt::format(
        "'{}': {}", printable(rule.pattern),
        usual != nullptr ? std::to_string(*usual) : fmt::format("{}", std::get<Ways>(rule.ways))));
  }
  return fmt::format("{{{}}}", fmt::join(entries, ", "));
}

std::shared_ptr<const Cuts> choose_cuts(const Split& split, const Schema& schema) {
  if (split.rules.empty()) return nullptr;
  std::vector<SplitRule> rules = split.rules;
  std::stable_partition(rules.begin(), rules.end(),
                        [](const SplitRule& rule) { return rule.pattern != "*"; });
  std::vector<bool> is_used(rules.size());
  auto cuts = std::make_shared<Cuts>();
  for (std::size_t tensor = 0; tensor < schema.size(); ++tensor) {
    const auto rule = std::ranges::find_if(rules, [&](const SplitRule& one) {
      return ::fnmatch(one.pattern.c_str(), schema[tensor].name.c_str(), 0) == 0;
    });
    if (rule != rules.end()) is_used[static_cast<std::size_t>(rule - rules.begin())] = true;
    if (rule == rules.end() || volume(schema[tensor].shape) == 0) {
      cuts->add_uncut();
      continue;
    }
    const CutGrid grid = grid_for(schema, tensor, *rule);
    if (grid.count() > limits::kCutBlocks) {
      fail<UnsupportedError>("split cuts tensor {} into more than {} blocks. Cut it fewer ways.",
                             quote(schema[tensor].name), limits::kCutBlocks);
    }
    cuts->add(grid);
  }
  for (std::size_t i = 0; i < rules.size(); ++i) {
    if (is_used[i] || rules[i].pattern == "*") continue;
    fail<MismatchError>(
        "the pattern {} in split applies to no tensor. It must match a whole checkpoint name, and "
        "come before any wider pattern.",
        quote(rules[i].pattern));
  }
  return cuts;
}

Split suggest_split(const TensorMap& map) {
  const Schema& schema = map.schema();
  const std::vector<std::size_t> split = map.split_tensors();
  const auto misfits_of = [&](int ways) {
    std::vector<std::size_t> misfits = split;
    std::erase_if(misfits, [&](std::size_t tensor) {
      return fits_grid(map, tensor, grid_for(schema, tensor, {"*", ways}));
    });
    return misfits;
  };
  int best = 1;
  std::vector<std::size_t> misfits = split;
  for (int ways = 2; ways <= kMostSuggestedWays && !misfits.empty(); ++ways) {
    std::vector<std::size_t> fewer = misfits_of(ways);
    if (fewer.size() >= misfits.size()) continue;
    best = ways;
    misfits = std::move(fewer);
  }

  Split suggested;
  // Compiled once, since libstdc++ races on its locale where two threads compile at the same time.
  static const std::regex kAnyNumber(R"(\d+|[*?[\\])");
  static const std::regex kLayerNumber(R"(\.\d+(?=\.)|[*?[\\])");
  // Names that differ only in numbers get one rule, unless they are split in different ways.
  std::map<std::string, std::set<std::optional<Ways>>> kinds;
  for (const std::size_t tensor : misfits.empty() ? misfits : split) {
    kinds[std::regex_replace(schema[tensor].name, kAnyNumber, "*")].insert(
        ways_that_fit(map, tensor));
  }
  std::set<std::string> patterns;
  for (const std::size_t tensor : misfits) {
    const std::optional<Ways> ways = ways_that_fit(map, tensor);
    std::string pattern = std::regex_replace(schema[tensor].name, kAnyNumber, "*");
    if (kinds[pattern].size() > 1)
      pattern = std::regex_replace(schema[tensor].name, kLayerNumber, "*");
    if (ways && patterns.insert(pattern).second) suggested.rules.push_back({pattern, *ways});
  }
  if (best > 1 || split.empty()) suggested.rules.push_back({"*", best});
  return suggested;
}

}  // namespace sparsesync
