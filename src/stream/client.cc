#include "stream/client.h"

#include "base/fail.h"
#include "model/casts.h"
#include "stream/stored_history.h"

namespace sparsesync {
namespace {

// A delta, a span or an anchor that a plan needs.
struct PlanStep {
  ManifestPtr manifest;
  DataRef data;
  std::optional<std::size_t> delta;  // Its place in the chain. Absent for the anchor.
};

std::vector<PlanStep> steps_of(const Plan& plan, StreamReader& reader, StoredHistory& history,
                               const Deadline& deadline) {
  std::vector<PlanStep> steps;
  for (const Edge& edge : plan.path) {
    steps.push_back({reader.manifest(edge.to, deadline), history.data_of(edge), steps.size()});
  }
  if (plan.anchor)
    steps.push_back(
        {reader.manifest(*plan.anchor, deadline), history.anchor(*plan.anchor).value()});
  return steps;
}

// The tensors that have runs in a step which the plan does not need.
std::vector<bool> unwanted_in(const PlanStep& step, const Table& table, const Plan& plan,
                              const std::vector<std::size_t>& tensors, History& history) {
  const TensorDigests* before = step.data.from ? history.at(*step.data.from).digests : nullptr;
  std::vector<bool> unwanted(table.digests.size());
  for (std::size_t tensor = 0; tensor < unwanted.size(); ++tensor) {
    unwanted[tensor] = table.original_of(tensor) == tensor &&
                       (before == nullptr || (*before)[tensor] != table.digests[tensor]);
  }
  for (const std::size_t tensor : tensors) {
    const Start& start = plan.starts[tensor];
    if (step.delta ? start.first_delta <= *step.delta : start.origin == Origin::kAnchor) {
      unwanted[table.original_of(tensor)] = false;
    }
  }
  return unwanted;
}

// For each tensor whose runs are needed only in part, the blocks that the share has.
std::map<std::size_t, std::vector<Box>> boxes_in(const Table& table, const FetchRequest& request) {
  std::map<std::size_t, std::vector<Box>> boxes;
  for (const std::size_t tensor : request.tensors) {
    if (!request.share->is_split(tensor)) continue;
    for (const std::size_t shard : request.share->shards(tensor)) {
      boxes[table.original_of(tensor)].push_back(request.share->source().shards()[shard].box);
    }
  }
  for (const std::size_t tensor : request.tensors) {
    if (!request.share->is_split(tensor)) boxes.erase(table.original_of(tensor));
  }
  return boxes;
}

}  // namespace

StreamClient::StreamClient(std::shared_ptr<Store> store, std::shared_ptr<const Source> base,
                           std::optional<fs::path> spool_folder)
    : reader_(std::move(store)),
      fetcher_(reader_, std::move(spool_folder)),
      base_(std::move(base)) {}

// Each round that fails rules out one more delta or anchor, so the rounds are bounded.
FetchResult StreamClient::fetch(const FetchRequest& request, CallContext& context) {
  const std::uint64_t target = request.target->version;
  const std::shared_ptr<const Schema> schema = reader_.schema(*request.target, context.deadline);
  const auto base = base_ && request.may_use_base
                        ? std::make_shared<const LocalCopy>(cast_like(base_, *schema), schema)
                        : nullptr;
  StoredHistory history(reader_, schema, request, base.get(), context);
  while (true) {
    const Plan plan = make_plan(*schema, target, request.tensors, request.live, history);
    const TensorDigests* digests = history.at(target).digests;
    if (plan.unreachable.empty() && digests != nullptr) {
      FetchResult result{{schema, *digests, plan.starts, base}};
      if (const TensorDigests* partial = request.has_partial_digests
                                             ? history.live_digests_at(target, history.at(target))
                                             : nullptr) {
        result.chain.partial_digests = *partial;
      }
      if (plan.live_is_first_version) result.live_version = plan.first_version;
      if (download_plan(plan, request, history, result, context.deadline)) return result;
    } else if (!history.search_harder()) {
      history.rethrow_any_fault();
      fail<MismatchError>(
          "{}: {} has no anchor for version {}, and nothing here matches {} in any version. Pass "
          "the "
          "checkpoint that it started from as the base (--base), here or to 'sparsesync anchor'.",
          base ? "wrong base" : "no base", quote(reader_.store().name()), target,
          quote_some(schema->names(plan.unreachable)));
    }
  }
}

// False if a step turned out to be lost or damaged, which the history then knows.
bool StreamClient::download_plan(const Plan& plan, const FetchRequest& request,
                                 StoredHistory& history, FetchResult& result,
                                 const Deadline& deadline) {
  const std::vector<PlanStep> steps = steps_of(plan, reader_, history, deadline);
  std::set<Attempt> attempts;
  for (const PlanStep& step : steps) attempts.insert(step.data.attempt);
  fetcher_.keep_only(attempts);
  // Otherwise whole tiles are replayed, from the base or an anchor.
  const bool needs_share_only =
      request.share != nullptr && std::ranges::all_of(steps, [&](const PlanStep& step) {
        return !step.delta || history.suits_live(step.manifest->version);
      });
  if (request.is_pipelined) result.under_way = std::make_unique<Download>(fetcher_, deadline);
  return std::ranges::all_of(steps, [&](const PlanStep& step) {
    return history.tolerate(step.data.attempt, [&] {
      const std::shared_ptr<const Table> table = reader_.table(*step.manifest, step.data, deadline);
      RunFilter filter{.is_unwanted = unwanted_in(step, *table, plan, request.tensors, history),
                       .takes_whole_buckets = request.whole_buckets};
      if (needs_share_only) filter.boxes = boxes_in(*table, request);
      (step.delta ? result.chain.deltas.emplace_back() : result.chain.anchor) =
          result.under_way
              ? result.under_way->add(*step.manifest, step.data, std::move(filter))
              : download(fetcher_, *step.manifest, step.data, std::move(filter), deadline);
    });
  });
}

Chain StreamClient::fetch_all(ManifestPtr target, CallContext& context) {
  std::vector<std::size_t> tensors = reader_.schema(*target, context.deadline)->all();
  return fetch({std::move(target), std::move(tensors)}, context).chain;
}

void StreamClient::forget_all_but(std::uint64_t version) {
  fetcher_.keep_only({});
  fetcher_.forget_early_up_to(version);
  reader_.keep_only(version);
}

}  // namespace sparsesync
