#include "delta/live_weights.h"

#include <algorithm>
#include <set>

#include "base/fail.h"

namespace sparsesync {
namespace {

constexpr std::uint64_t kSmallestBudgetBytes = 256 * limits::kMiB;

Schema subset_of(const Schema& schema, const std::vector<std::size_t>& tensors) {
  std::vector<TensorSpec> specs;
  specs.reserve(tensors.size());
  for (const std::size_t tensor : tensors) specs.push_back(schema[tensor]);
  return Schema(std::move(specs));
}

TensorMap map_of(const Source& source, const Schema& schema,
                 const std::vector<std::size_t>& followed, const LiveOptions& options) {
  if (!options.only) return {source, schema, options.coverage};
  const Schema only = subset_of(schema, followed);
  return {source, schema, options.coverage, &only};
}

// A checkpoint leaves out the second name of a tied tensor.
void drop_second_names(std::vector<std::string>& names, const Schema& followed,
                       const Source& weights) {
  std::set<std::string> matched;
  for (const ShardInfo& shard : weights.shards()) matched.insert(checkpoint_name(shard.name));
  const ShardMatch match = match_shards(weights.shards(), {&followed});
  for (const std::string& name : match.differences.unknown) matched.erase(checkpoint_name(name));
  std::erase_if(names,
                [&](const std::string& name) { return matched.contains(checkpoint_name(name)); });
}

}  // namespace

void refresh_for(Target& target, const Schema& schema) {
  choose_names(target, schema);
  target.refresh();
}

std::vector<std::size_t> followed_tensors(const Schema& schema,
                                          const std::optional<std::vector<std::string>>& only,
                                          const Source& weights) {
  if (!only) return schema.all();
  std::set<std::size_t> chosen;
  std::vector<std::string> unknown;
  for (const std::string& name : *only) {
    if (const std::optional<std::size_t> tensor = schema.find(checkpoint_name(name))) {
      chosen.insert(*tensor);
    } else {
      unknown.push_back(name);
    }
  }
  std::vector<std::size_t> tensors(chosen.begin(), chosen.end());
  if (!unknown.empty()) drop_second_names(unknown, subset_of(schema, tensors), weights);
  if (!unknown.empty()) {
    fail<MismatchError>("'only' names {}, which the stream does not have. Use checkpoint names.",
                        quote_some(unknown));
  }
  return tensors;
}

LiveWeights::LiveWeights(Target& target, std::shared_ptr<const Schema> schema,
                         const LiveOptions& options)
    : owner_(options.owner),
      target_(target),
      schema_(std::move(schema)),
      followed_(followed_tensors(*schema_, options.only, target)),
      shards_(target.shards()),
      map_(map_of(target, *schema_, followed_, options)),
      patch_budget_bytes_(
          options.patch_bytes.value_or(std::max(kSmallestBudgetBytes, bytes_in(shards_) / 10))),
      has_partial_digests_(options.has_partial_digests) {
  Differences differences = map_.differences();
  const auto is_left_out = [&](const std::string& name) { return options.left_out.contains(name); };
  std::erase_if(differences.missing, is_left_out);
  std::erase_if(differences.unknown, is_left_out);
  differences.require_none(options.wording);
  if (!options.left_out.empty()) {
    std::erase_if(followed_,
                  [&](std::size_t tensor) { return is_left_out((*schema_)[tensor].name); });
  }
  if (has_partial_digests_) followed_ = map_.held();
  for (const std::size_t tensor : map_.held()) {
    for (const std::size_t shard : map_.shards(tensor)) {
      if (shards_[shard].writable || volume(shards_[shard].box.extent) == 0) continue;
      fail<UnsupportedError>("tensor {} is read-only, or repeats its memory. Pass a writable copy.",
                             quote(shards_[shard].name));
    }
  }
}

std::vector<std::size_t> LiveWeights::owned(std::vector<std::size_t> tensors) const {
  std::erase_if(tensors, [&](std::size_t tensor) { return !owns(tensor); });
  return tensors;
}

bool LiveWeights::overlaps(std::size_t tensor) const {
  return std::ranges::any_of(map_.shards(tensor),
                             [&](std::size_t shard) { return shards_[shard].overlaps; });
}

void LiveWeights::require_ties_hold(const TensorDigests& wanted) const {
  for (const auto& [tensor, first] : map_.ties()) {
    if (wanted[tensor] == wanted[first]) continue;
    fail<MismatchError>(
        "tensors {} and {} share memory here, but are to get different values. Untie them.",
        quote((*schema_)[first].name), quote((*schema_)[tensor].name));
  }
}

std::vector<PartSum> LiveWeights::measure(CallContext& context) const {
  std::vector<PartSum> sums = sum_tensors(map_, owned(followed_), context);
  add_tied_sums(sums);
  return sums;
}

// A tied tensor has one shard, and so one sum.
void LiveWeights::add_tied_sums(std::vector<PartSum>& sums) const {
  std::vector<PartSum> tied;
  for (const auto& [tensor, first] : map_.ties()) {
    const auto sum = std::ranges::lower_bound(sums, first, {}, &PartSum::tensor);
    if (sum != sums.end() && sum->tensor == first) tied.emplace_back(*sum).tensor = tensor;
  }
  sums.insert(sums.end(), tied.begin(), tied.end());
}

TensorDigests LiveWeights::add_up(std::span<const std::size_t> tensors,
                                  std::vector<PartSum> sums) const {
  return has_partial_digests_
             ? add_up_partially(TensorDigests(schema_->size(), kNoDigest), sums)
             : sparsesync::add_up(*schema_, tensors, std::move(sums), OnDoubt::kGiveNone);
}

}  // namespace sparsesync
